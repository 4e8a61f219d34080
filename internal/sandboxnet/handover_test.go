package sandboxnet_test

import (
	"net"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/sandboxnet"
	"github.com/coppice/coppice/internal/testbed"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

func TestHandedOverSocketsGetAllOfAGuestsConnections(t *testing.T) {
	dir := testbed.Dir(t)
	network, err := sandboxnet.CreateSlot(dir, isolationv1.NetworkDevice_NETWORK_DEVICE_VETH)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, sandboxnet.RemoveSlot(dir)) })
	address := &net.UnixAddr{Net: "unix", Name: filepath.Join(dir, "wire.sock")}
	gateway, err := net.ListenUnix("unix", address)
	require.NoError(t, err)
	defer gateway.Close()

	// The second round simulates a restart of the node.
	for range 2 {
		sockets, err := sandboxnet.OpenSockets(sandboxnet.GatewayNamespace(dir))
		require.NoError(t, err)
		node, err := net.DialUnix("unix", nil, address)
		require.NoError(t, err)
		require.NoError(t, sockets.Send(node, "one", &gatewayv1.Rules{Revision: 7}, 0))
		accepted, err := gateway.AcceptUnix()
		require.NoError(t, err)
		got, err := sandboxnet.Receive(accepted)
		require.NoError(t, err)
		require.Equal(t, "one", got.SandboxID)
		require.EqualValues(t, 7, got.Rules.GetRevision())

		require.NoError(t, sandboxnet.InNamespace(network.GetNamespacePath(), func() error {
			conn, err := net.Dial("tcp", "192.0.2.9:5432")
			if err == nil {
				t.Cleanup(func() { conn.Close() })
			}
			return err
		}))
		conn, err := got.Streams.Accept()
		require.NoError(t, err)
		destination, err := sandboxnet.Destination(conn)
		require.NoError(t, err)
		require.Equal(t, "192.0.2.9:5432", destination.String())

		sockets.Close()
		for _, closer := range []interface{ Close() error }{conn, got.Streams, got.Lookups, node, accepted} {
			require.NoError(t, closer.Close())
		}
	}
}
