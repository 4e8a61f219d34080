package sandboxnet

import (
	"net"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"

	"github.com/coppice/coppice/internal/guestnet"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

func create(t *testing.T, device isolationv1.NetworkDevice) (string, *isolationv1.Network) {
	dir := t.TempDir()
	network, err := CreateSlot(dir, device)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, RemoveSlot(dir)) })
	return dir, network
}

func in(path string, job func() error) error {
	return onLockedThread(func() error {
		namespace, err := netns.GetFromPath(path)
		if err != nil {
			return err
		}
		defer namespace.Close()
		if err := netns.Set(namespace); err != nil {
			return err
		}
		return job()
	})
}

func TestEveryAddressEndsAtTheGateway(t *testing.T) {
	dir, network := create(t, isolationv1.NetworkDevice_NETWORK_DEVICE_VETH)
	dial := func() error {
		conn, err := net.DialTimeout("tcp4", "192.0.2.7:443", 30*time.Second)
		if err != nil {
			return err
		}
		return conn.Close()
	}
	require.ErrorIs(t, in(network.GetNamespacePath(), dial), syscall.ECONNREFUSED)

	var listener net.Listener
	require.NoError(t, in(GatewayNamespace(dir), func() (err error) {
		listener, err = net.Listen("tcp4", ":443")
		return err
	}))
	defer listener.Close()
	require.NoError(t, in(network.GetNamespacePath(), dial))
	conn, err := listener.Accept()
	require.NoError(t, err)
	defer conn.Close()
	assert.Equal(t, "192.0.2.7:443", conn.LocalAddr().String())
	assert.Contains(t, conn.RemoteAddr().String(), guestnet.Guest.Addr().String())
}

func TestDevices(t *testing.T) {
	for device, want := range map[isolationv1.NetworkDevice][]string{
		isolationv1.NetworkDevice_NETWORK_DEVICE_VETH: {"veth", guestnet.GuestMAC, guestnet.Guest.String()},
		isolationv1.NetworkDevice_NETWORK_DEVICE_TAP:  {"tuntap", guestnet.GatewayMAC, guestnet.Gateway.String()},
	} {
		_, network := create(t, device)
		var got []string
		require.NoError(t, in(network.GetNamespacePath(), func() error {
			link, err := netlink.LinkByName(network.GetDevice())
			if err != nil {
				return err
			}
			got = []string{link.Type(), link.Attrs().HardwareAddr.String()}
			addresses, err := netlink.AddrList(link, netlink.FAMILY_ALL)
			for _, address := range addresses {
				got = append(got, address.IPNet.String())
			}
			return err
		}))
		assert.Equal(t, want, got)
	}
}

func TestNoThreadStaysInNamespace(t *testing.T) {
	original, err := os.Readlink("/proc/self/ns/net")
	require.NoError(t, err)
	create(t, isolationv1.NetworkDevice_NETWORK_DEVICE_VETH)
	threads, err := filepath.Glob("/proc/self/task/*/ns/net")
	require.NoError(t, err)
	for _, thread := range threads {
		namespace, err := os.Readlink(thread)
		require.NoError(t, err)
		assert.Equal(t, original, namespace)
	}
}

func TestFailedOrPartialSlotIsRemoved(t *testing.T) {
	dir, _ := create(t, isolationv1.NetworkDevice_NETWORK_DEVICE_VETH)
	empty := func() {
		entries, err := os.ReadDir(dir)
		require.NoError(t, err)
		assert.Empty(t, entries)
	}
	_, err := CreateSlot(dir, isolationv1.NetworkDevice_NETWORK_DEVICE_UNSPECIFIED)
	require.ErrorContains(t, err, "only veth and tap")
	empty()

	require.NoError(t, os.WriteFile(GatewayNamespace(dir), nil, 0o600))
	require.NoError(t, RemoveSlot(dir), "a half-made slot")
	empty()
	require.NoError(t, RemoveSlot(filepath.Join(dir, "missing")))
}
