package e2e

import (
	"bufio"
	"bytes"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/coppice/coppice/client"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	echoPort = 7001
	// echoServer says "bye" once its caller has sent all, and notes each connection that has ended.
	echoServer = `
import socketserver
class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        try:
            while data := self.request.recv(1 << 16):
                self.request.sendall(data)
            self.request.sendall(b"bye")
        finally:
            print("ended", file=open("/dev/shm/ended", "a"))
socketserver.ThreadingTCPServer(("127.0.0.1", 7001), Echo).serve_forever()
`
)

func (s session) dialEcho() *client.Conn {
	s.t.Helper()
	s.start(&v1.Command{Args: []string{"python3", "-S", "-c", echoServer}})
	var conn *client.Conn
	s.eventually(func(c *assert.CollectT) {
		var err error
		conn, err = s.Dial(s.ctx, s.id, echoPort)
		assert.NoError(c, err)
	})
	s.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func requireEcho(t *testing.T, conn net.Conn) {
	t.Helper()
	sent := rand.Text()
	_, err := io.WriteString(conn, sent)
	require.NoError(t, err)
	got := make([]byte, len(sent))
	_, err = io.ReadFull(conn, got)
	require.NoError(t, err)
	require.Equal(t, sent, string(got))
}

func TestPromise7APortsBytesOutliveSnapshotsAndSleep(t *testing.T) {
	s := shared(t).create()
	refused(t, errorOf(s.Dial(s.ctx, s.id, echoPort)), codes.FailedPrecondition, "nothing listens on port 7001")
	conn := s.dialEcho()

	sent, echoed := make([]byte, 24<<20), make(chan []byte, 1)
	rand.Read(sent)
	go func() {
		all, err := io.ReadAll(conn)
		assert.NoError(t, err)
		echoed <- all
	}()
	for i, upset := range []func(){func() { s.snapshot(full) }, s.pause, s.suspend} {
		written := make(chan error)
		go func() { written <- errorOf(conn.Write(sent[i<<23 : (i+1)<<23])) }()
		upset()
		require.NoError(t, <-written)
	}
	require.NoError(t, conn.CloseWrite())
	assert.True(t, bytes.Equal(append(sent, "bye"...), <-echoed))
}

func TestAConnectionStaysWithItsHistory(t *testing.T) {
	s := shared(t).create()
	conn := s.dialEcho()
	requireEcho(t, conn)
	before := s.snapshot(full)

	s.fork(1)[0].awaitScript("test -s /dev/shm/ended")
	requireEcho(t, conn)
	s.sh("test ! -e /dev/shm/ended")

	s.rollback(before)
	refused(t, errorOf(conn.Read(make([]byte, 1))), codes.Aborted, "rolled back")
	s.awaitScript("test -s /dev/shm/ended")
}

func TestAConnectionOutlivesTheServices(t *testing.T) {
	s := exclusive(t).create()
	conn := s.dialEcho()
	for _, part := range []string{"scheduler", "node"} {
		require.NoError(t, s.Signal(s.ctx, part, syscall.SIGKILL))
		requireEcho(t, conn)
	}
	s.awaitReadyNode()
}

func TestPortForwardWakesASession(t *testing.T) {
	s := shared(t).create()
	require.NoError(t, s.dialEcho().Close())
	code, _, stderr := outcome(t, s.Command(s.ctx, "port-forward", s.id, "80:http"))
	assert.Equal(t, 1, code)
	assert.Contains(t, stderr, "is not PORT or LOCAL:PORT")

	forward := s.Command(s.ctx, "port-forward", s.id, fmt.Sprint("0:", echoPort))
	output, err := forward.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, forward.Start())
	address, err := bufio.NewReader(output).ReadString('\n')
	require.NoError(t, err)

	s.cli("update", s.id, "--idle-pause", "1s", "--idle-suspend", "2s")
	s.awaitState(suspended)
	conn, err := net.Dial("tcp", strings.TrimSpace(address))
	require.NoError(t, err)
	defer conn.Close()
	requireEcho(t, conn)
	require.NoError(t, conn.(*net.TCPConn).CloseWrite())
	last, err := io.ReadAll(conn)
	require.NoError(t, err)
	assert.Equal(t, "bye", string(last))

	require.NoError(t, forward.Process.Signal(syscall.SIGINT))
	assert.EqualError(t, forward.Wait(), "exit status 130")
}
