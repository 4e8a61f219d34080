package agents

import (
	"context"
	"io"
	"net"
	"net/http"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/stack"
)

// server shows the headers that it gets, and after a WebSocket handshake says hello.
const server = `
import base64, hashlib, http.server
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_GET(self):
        if key := self.headers["Sec-WebSocket-Key"]:
            accept = base64.b64encode(hashlib.sha1(key.encode() + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest())
            self.wfile.write(b"HTTP/1.1 101 \r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: %s\r\n\r\n" % accept)
            self.rfile.read(6)
            self.wfile.write(b"\x81\x05hello")
        else:
            body = (self.path + str(self.headers)).encode()
            self.wfile.write(b"HTTP/1.1 200 \r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
`

// browser takes every name for the edge's, as browsers do those under localhost.
func (r *rig) browser() *http.Client {
	return &http.Client{Transport: &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", r.Config.Edge.Listen)
	}}}
}

func (r *rig) get(url, key string) (int, string) {
	request, err := http.NewRequestWithContext(r.ctx, http.MethodGet, url, nil)
	require.NoError(r.t, err)
	request.Header.Set("Coppice-Key", key)
	response, err := r.browser().Do(request)
	require.NoError(r.t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(r.t, err)
	return response.StatusCode, string(body)
}

func TestAPortIsPrivateUntilMadePublic(t *testing.T) {
	r := newRig(t)
	id := r.create()
	access, err := client.StackConfig(r.DataDir)
	require.NoError(t, err)
	url, err := r.PortURL(id, 8000)
	require.NoError(t, err)
	expect := func(code int, text, key string) string {
		t.Helper()
		gotCode, body := r.get(url+"/a%2Fb?c;d", key)
		assert.Equal(t, code, gotCode)
		assert.Contains(t, body, text)
		return body
	}
	expect(http.StatusBadGateway, "port is not open", access.APIKey)
	r.coppice("exec", "-d", id, "--", "python3", "-c", server)
	r.sh(id, "until curl -s localhost:8000; do sleep 0.1; done")
	assert.NotContains(t, expect(http.StatusOK, "/a%2Fb?c;d", access.APIKey), access.APIKey)

	r.coppice("suspend", id)
	expect(http.StatusBadGateway, "is private", "")
	expect(http.StatusUnauthorized, "not known", "cpk_wrong")
	assert.Regexp(t, `state +suspended`, r.coppice("inspect", id))
	r.coppice("update", id, "--public-port", "8000")
	expect(http.StatusOK, "Host: 8000-"+id+".localhost", "")

	socket, _, err := websocket.Dial(r.ctx, url, &websocket.DialOptions{HTTPClient: r.browser()}) //nolint:bodyclose // The socket has it.
	require.NoError(t, err)
	r.coppice("snapshot", "--full", id)
	require.NoError(t, socket.Write(r.ctx, websocket.MessageText, nil))
	_, message, err := socket.Read(r.ctx)
	require.NoError(t, err)
	assert.Equal(t, "hello", string(message))
	require.NoError(t, socket.CloseNow())

	r.coppice("update", id, "--private-port", "8000", "--idle-pause", "1s")
	expect(http.StatusBadGateway, "is private", "")
	assert.Eventually(t, func() bool {
		return r.coppice("ls", "-q", "--state", "paused") == id
	}, stack.Scaled(time.Minute), 200*time.Millisecond, "the edge keeps the session awake")
}
