package fleet

import (
	"context"
	"crypto/rand"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/stack"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	running   = v1.SessionState_SESSION_STATE_RUNNING
	paused    = v1.SessionState_SESSION_STATE_PAUSED
	suspended = v1.SessionState_SESSION_STATE_SUSPENDED
	failed    = v1.SessionState_SESSION_STATE_FAILED
)

// user is one test's use of a control plane. Its methods fail the test on an error.
type user struct {
	*client.Client
	host *stack.Stack
	t    *testing.T
	ctx  context.Context
}

func newUser(t *testing.T, host *stack.Stack, api *client.Client) user {
	ctx, cancel := context.WithTimeout(context.Background(), stack.Scaled(30*time.Minute))
	t.Cleanup(cancel)
	return user{Client: api, host: host, t: t, ctx: ctx}
}

func (u user) coppice(args ...string) string {
	u.t.Helper()
	output, err := u.host.Coppice(u.ctx, args...)
	require.NoError(u.t, err)
	return output
}

// refused returns what a command that must fail has said.
func (u user) refused(args ...string) string {
	u.t.Helper()
	_, err := u.host.Coppice(u.ctx, args...)
	require.Error(u.t, err)
	return err.Error()
}

func (u user) setSecret(name, value string) {
	u.t.Helper()
	_, err := u.Secrets.SetSecret(u.ctx, &v1.SetSecretRequest{Secret: &v1.Secret{Name: name, Bindings: []*v1.Binding{{Host: siteName}}}, Value: []byte(value)})
	require.NoError(u.t, err)
}

// session has a token, which it keeps in a process and in a file.
type session struct {
	user
	id, token string
}

const tokenServer = `
import os, socket
token, server = os.environ["MARK"].encode(), socket.create_server(("127.0.0.1", 7000))
while True:
    with server.accept()[0] as caller:
        caller.sendall(token)
`

// create makes a session with the flags of `coppice create`.
func (u user) create(flags ...string) session {
	u.t.Helper()
	s := session{u, u.coppice(append([]string{"create"}, flags...)...), rand.Text()}
	_, err := u.Start(u.ctx, s.id, &v1.Command{Args: []string{"python3", "-S", "-c", tokenServer}, Env: map[string]string{"MARK": s.token}})
	require.NoError(u.t, err)
	s.sh("until cat </dev/tcp/127.0.0.1/7000 >mark; do sleep 0.05; done 2>/dev/null")
	return s
}

func (u user) remove(id string) {
	if _, err := u.Sessions.DeleteSession(u.ctx, &v1.DeleteSessionRequest{Session: id}); status.Code(err) != codes.NotFound {
		assert.NoError(u.t, err)
	}
}

func bash(script string) *v1.Command { return &v1.Command{Args: []string{"bash", "-c", script}} }

func (s session) sh(script string) string {
	s.t.Helper()
	var output strings.Builder
	result, err := s.Run(s.ctx, s.id, bash(script), client.Streams{Stdout: &output, Stderr: &output})
	require.NoError(s.t, err, script)
	require.Zero(s.t, result.Exit.GetCode(), "%s\n%s", script, &output)
	return strings.TrimSpace(output.String())
}

// requireIntact checks that both memory and disk have the token.
func (s session) requireIntact() {
	s.t.Helper()
	require.Equal(s.t, s.token+s.token, s.sh("cat - mark </dev/tcp/127.0.0.1/7000"))
}

func (s session) get() *v1.Session {
	s.t.Helper()
	found, err := s.Sessions.GetSession(s.ctx, &v1.GetSessionRequest{Session: s.id})
	require.NoError(s.t, err)
	return found.GetSession()
}

func (s session) await(ready func(*v1.Session) bool) *v1.Session {
	s.t.Helper()
	eventually(s.t, func(c *assert.CollectT) {
		found, err := s.Sessions.GetSession(s.ctx, &v1.GetSessionRequest{Session: s.id})
		require.NoError(c, err)
		assert.True(c, ready(found.GetSession()), "%v", found.GetSession())
	})
	return s.get()
}

func (s session) suspend() error {
	_, err := s.Sessions.SuspendSession(s.ctx, &v1.SuspendSessionRequest{Session: s.id})
	return err
}

func (s session) restore() error {
	_, err := s.Sessions.RestoreSession(s.ctx, &v1.RestoreSessionRequest{Session: s.id})
	return err
}
