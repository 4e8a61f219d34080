package sandboxnet_test

import (
	"bytes"
	"net"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/encoding/protodelim"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/sandboxnet"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
)

// Receive accepts a handover completely or not at all, and leaks no socket either way.
func FuzzReceive(f *testing.F) {
	valid := bytes.NewBuffer([]byte{1})
	_, err := protodelim.MarshalTo(valid, &gatewayv1.ConfigureRequest{SandboxId: "one", Rules: &gatewayv1.Rules{Revision: 7}})
	require.NoError(f, err)
	for count := range uint8(4) {
		f.Add(valid.Bytes(), count)
	}
	f.Add([]byte("\x01\xff\xff\xff\xff\x0f"), uint8(2))
	f.Add([]byte("\x02\x00"), uint8(2))

	f.Fuzz(func(t *testing.T, sent []byte, count uint8) {
		if count %= 4; len(sent) == 0 || len(sent) > 4096 {
			return
		}
		link, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
		require.NoError(t, err)
		// The other end of this pair reads EOF once every copy of the passed end is closed.
		passed, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK, 0)
		require.NoError(t, err)
		defer unix.Close(passed[1])
		require.NoError(t, unix.Sendmsg(link[0], sent, unix.UnixRights([]int{passed[0], passed[0], passed[0]}[:count]...), nil, 0))
		_, _ = unix.Close(link[0]), unix.Close(passed[0])
		file := os.NewFile(uintptr(link[1]), "link")
		defer file.Close()
		conn, err := net.FileConn(file)
		require.NoError(t, err)
		defer conn.Close()

		var want gatewayv1.ConfigureRequest
		whole := sent[0] == 1 && protodelim.UnmarshalFrom(bytes.NewReader(sent[1:]), &want) == nil
		if got, err := sandboxnet.Receive(conn.(*net.UnixConn)); err == nil {
			require.True(t, whole && count >= 2)
			require.Equal(t, want.GetSandboxId(), got.SandboxID)
			require.True(t, proto.Equal(want.GetRules(), got.Rules))
			_, _ = got.Streams.Close(), got.Lookups.Close()
		} else {
			require.False(t, whole && count == 2, "%v", err)
		}
		_, err = unix.Read(passed[1], make([]byte, 1))
		require.NoError(t, err, "a socket that was passed is still open")
	})
}
