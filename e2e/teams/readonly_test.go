package teams

import (
	"context"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/coder/websocket"
	"github.com/coder/websocket/wsjson"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/coppice/coppice/client"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

func (m member) state(session string) v1.SessionState {
	found, _ := m.Sessions.GetSession(m.ctx, &v1.GetSessionRequest{Session: session})
	return found.GetSession().GetState()
}

// read copies a file out with the command line.
func (m member) read(session, path string) string {
	m.t.Helper()
	local := filepath.Join(m.t.TempDir(), "copy")
	m.coppice("cp", session+":"+path, local)
	content, err := os.ReadFile(local)
	require.NoError(m.t, err)
	return string(content)
}

func TestAReadOnlyKeyChangesNothing(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	tm.admin.coppice("user", "add", "other")
	session := tm.developer.coppice("create", "--for-user", "owner", "--disk-every", "never", "--full-every", "never")
	write := func(text string) { tm.developer.coppice("exec", session, "--", "sh", "-c", "printf "+text+" >note") }
	write("first")
	tm.developer.coppice("snapshot", "--name", "kept", session)
	process := tm.developer.coppice("exec", "-d", session, "--", "sleep", "1000")
	history := func() string {
		return tm.admin.coppice("snapshots", "--json", session) + tm.admin.coppice("events", "--json", session)
	}

	write("second")
	before := history()
	assert.Contains(t, tm.viewer.coppice("diff", session, "kept", "--", "note"), "+second")
	assert.Equal(t, before, history())

	// No snapshot has this content, so reading the last one would give stale content.
	write("third")
	for _, sleep := range []string{"pause", "suspend"} {
		tm.admin.coppice(sleep, session)
		state, before := tm.admin.state(session), history()
		for _, reader := range []member{tm.viewer, tm.approver, tm.key(&v1.CreateKeyRequest{User: "other"})} {
			assert.Equal(t, "third", reader.read(session, "note"), sleep)
			assert.Contains(t, reader.fails("ps", session), "does not wake it")
		}
		assert.Contains(t, tm.viewer.coppice("diff", session, "kept", "--", "note"), "+third")
		assert.Contains(t, tm.viewer.fails("attach", session, process), "does not wake it")
		assert.Contains(t, tm.edge("POST", "/mcp", `{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "read", "arguments": {"path": "note", "session": "`+session+`"}}}`,
			"Authorization", "Bearer "+tm.viewer.secret, "Content-Type", "application/json", "Accept", "application/json, text/event-stream"), "third")
		for _, method := range publicMethods() {
			if method.Input().Fields().ByName("session") != nil {
				_, _ = tm.viewer.invoke(method, requestFor(method, map[string]string{"session": session}))
				require.Equal(t, state, tm.admin.state(session), "after %s", method.Name())
			}
		}
		assert.Equal(t, before, history(), sleep)
	}
	assert.Equal(t, "third", tm.developer.read(session, "note"))
	assert.Equal(t, v1.SessionState_SESSION_STATE_RUNNING, tm.admin.state(session))
}

func TestAViewersStreamsBlockNothing(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	session := tm.developer.coppice("create")
	process := tm.developer.coppice("exec", "-d", session, "--", "sh", "-c", "until test -e go; do sleep .1; done; head -c 200M /dev/zero; touch done")
	watch, err := tm.viewer.Files.WatchDirectory(tm.ctx, &v1.WatchDirectoryRequest{Session: session, Location: client.Locate("/etc", "")})
	require.NoError(t, err)
	require.NoError(t, errorOf(watch.Recv()))
	// The viewer stops reading here.
	output, err := tm.viewer.Processes.AttachProcess(tm.ctx, &v1.AttachProcessRequest{Session: session, ProcessId: process})
	require.NoError(t, err)
	require.NoError(t, errorOf(output.Recv()))
	tm.developer.coppice("exec", "--timeout", "2m", session, "--", "sh", "-c", "touch go; until test -e done; do sleep .1; done")

	tm.developer.coppice("update", session, "--idle-pause", "1s")
	tm.eventually(func(c *assert.CollectT) {
		assert.Equal(c, v1.SessionState_SESSION_STATE_PAUSED, tm.admin.state(session))
	})
	tm.admin.coppice("key", "revoke", tm.viewer.secret)
	for err == nil {
		_, err = watch.Recv()
	}
	requireRefusal(t, err, codes.Unauthenticated, "was revoked")
	assert.NotContains(t, tm.admin.coppice("events", session), "resumed")
}

func TestAViewersTrafficWakesNoE2BSandbox(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	owner := []string{"X-Api-Key", tm.developer.secret}
	s := tm.sandboxOf(tm.edge("POST", "/sandboxes", `{"templateID": "base", "autoPause": true, "autoResume": {"enabled": true}}`, owner...))
	tm.developer.coppice("exec", s.SandboxID, "--", "sh", "-c", "printf hello >note")
	seen := tm.sandboxOf(tm.edge("GET", "/sandboxes/"+s.SandboxID, "", "X-Api-Key", tm.viewer.secret))
	require.Regexp(t, "^20", tm.edge("POST", "/sandboxes/"+s.SandboxID+"/pause", "{}", owner...))
	read := func(token string) string {
		return tm.edge("GET", "/files?path=note", "", "E2b-Sandbox-Id", s.SandboxID, "E2b-Sandbox-Port", "49983", "X-Access-Token", token)
	}

	assert.Equal(t, "200 hello", read(seen.EnvdAccessToken))
	assert.Contains(t, tm.edge("GET", "/", "", "E2b-Sandbox-Id", s.SandboxID, "E2b-Sandbox-Port", "8000", "Coppice-Key", tm.viewer.secret), "its role is viewer")
	assert.Equal(t, v1.SessionState_SESSION_STATE_SUSPENDED, tm.admin.state(s.SandboxID))
	assert.Equal(t, "200 hello", read(s.EnvdAccessToken))
	assert.Equal(t, v1.SessionState_SESSION_STATE_RUNNING, tm.admin.state(s.SandboxID))
}

func TestEveryOpenCallEndsWithItsKey(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	key, session := tm.key(&v1.CreateKeyRequest{}), tm.admin.coppice("create")
	reader := tm.admin.coppice("exec", "-d", session, "--", "python3", "-m", "http.server", "8000")
	var port *client.Conn
	tm.eventually(func(c *assert.CollectT) {
		var err error
		port, err = key.Dial(tm.ctx, session, 8000)
		require.NoError(c, err)
	})
	defer port.Close()
	upload, err := key.Files.WriteFile(tm.ctx)
	require.NoError(t, err)
	require.NoError(t, upload.Send(&v1.WriteFileRequest{Header: &v1.WriteFileHeader{Session: session, Location: client.Locate("part", "")}, Data: []byte("x")}))
	require.NoError(t, errorOf(upload.Recv()))
	events, err := key.Events.WatchEvents(tm.ctx, &v1.WatchEventsRequest{Session: session, Follow: true})
	require.NoError(t, err)
	require.NoError(t, errorOf(events.Recv()))
	output, err := key.Processes.AttachProcess(tm.ctx, &v1.AttachProcessRequest{Session: session, ProcessId: reader})
	require.NoError(t, err)
	require.NoError(t, errorOf(output.Recv()))
	tm.admin.coppice("pause", session)
	written := make(chan error, 1)
	port.Wait = true
	go func() { written <- errorOf(port.Write([]byte("GET /"))) }()

	tm.admin.coppice("key", "revoke", key.secret)
	for name, next := range map[string]func() error{
		"an upload": func() error { return errorOf(upload.Recv()) },
		"events":    func() error { return errorOf(events.Recv()) },
		"output":    func() error { return errorOf(output.Recv()) },
		"a port":    func() error { return errorOf(port.Read(make([]byte, 1))) },
		"a write":   func() error { return <-written },
	} {
		for err = nil; err == nil; {
			err = next()
		}
		assert.ErrorContains(t, err, "was revoked", name)
	}
}

// openShell does what the console's page does, and returns once the shell has written something.
func (m member) openShell(session string) *websocket.Conn {
	conn, response, err := websocket.Dial(m.ctx, "ws://"+theStack.Config.Edge.Listen+"/api/terminal", &websocket.DialOptions{Host: "console.localhost"}) //nolint:bodyclose // The library closes it.
	require.NoError(m.t, err)
	require.Equal(m.t, http.StatusSwitchingProtocols, response.StatusCode)
	conn.SetReadLimit(-1)
	m.t.Cleanup(func() { _ = conn.CloseNow() })
	require.NoError(m.t, wsjson.Write(m.ctx, conn, map[string]string{"key": m.secret, "session": session}))
	kind, output, err := conn.Read(m.ctx)
	require.NoError(m.t, err)
	require.Equal(m.t, websocket.MessageBinary, kind, "%s", output)
	return conn
}

func TestAConsoleShellEndsWithItsKey(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	session := tm.admin.coppice("create", "--name", "box")
	for name, end := range map[string]func(key member, page *websocket.Conn){
		"revoked": func(key member, _ *websocket.Conn) { tm.admin.coppice("key", "revoke", key.secret) },
		"signed out": func(key member, page *websocket.Conn) {
			key.coppice("key", "revoke", key.secret)
			require.NoError(t, page.CloseNow())
		},
		"revoked while the page draws nothing": func(key member, page *websocket.Conn) {
			require.NoError(t, page.Write(tm.ctx, websocket.MessageBinary, []byte("exec yes\n")))
			for range 10 {
				_, _, err := page.Read(tm.ctx)
				require.NoError(t, err)
			}
			tm.admin.coppice("key", "revoke", key.secret)
		},
		"revoked while the session is paused": func(key member, page *websocket.Conn) {
			tm.admin.coppice("pause", session)
			tm.admin.coppice("key", "revoke", key.secret)
			assert.Contains(t, readUntilClosed(tm.ctx, page), "was revoked")
			assert.Equal(t, v1.SessionState_SESSION_STATE_PAUSED, tm.admin.state(session))
		},
	} {
		key := tm.key(&v1.CreateKeyRequest{})
		end(key, key.openShell("box"))
		tm.eventually(func(c *assert.CollectT) {
			running, err := tm.admin.Processes.ListProcesses(tm.ctx, &v1.ListProcessesRequest{Session: session})
			require.NoError(c, err)
			assert.Empty(c, running.GetProcesses(), name)
		})
	}
}

// readUntilClosed reads until the edge closes the connection.
func readUntilClosed(ctx context.Context, page *websocket.Conn) string {
	var all strings.Builder
	for {
		_, output, err := page.Read(ctx)
		if all.Write(output); err != nil {
			return all.String()
		}
	}
}
