package channel

import (
	"io"
	"net"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyASilentHostIsDialledMoreSlowly(t *testing.T) {
	path := filepath.Join(t.TempDir(), "socket")
	listener, err := net.Listen("unix", path)
	require.NoError(t, err)
	defer listener.Close()
	channel, err := New("unix:" + path)
	require.NoError(t, err)
	connect := func(times int, greeting string) {
		for range times {
			guest, err := channel.Accept()
			require.NoError(t, err)
			host, err := listener.Accept()
			require.NoError(t, err)
			if greeting != "" {
				_, err = io.WriteString(host, greeting)
				require.NoError(t, err)
				_, err = guest.Read(make([]byte, 1))
				require.NoError(t, err)
			}
			_, _ = host.Close(), guest.Close()
		}
	}
	connect(3, "")
	assert.Equal(t, 4*firstPause, channel.pause)
	// Snapshots in quick succession each end a connection.
	connect(10, "hello")
	assert.Equal(t, firstPause, channel.pause)
}
