// Package teams tests what an administrator relies on: organisations, roles, tool policy,
// approvals, the audit log and the console. All tests share one stack, each in organisations
// of its own, inside a network namespace with no route out.
package teams

import (
	"context"
	"crypto/rand"
	"errors"
	"os/exec"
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
	testTimeout       = 15 * time.Minute
	eventuallyTimeout = time.Minute
)

var (
	theStack *stack.Stack
	// setupHooks run before the stack starts, and may add to its options.
	setupHooks []func(*stack.Options) error
	// cleanupHooks run after the stack has stopped.
	cleanupHooks []func() error
)

func TestMain(m *testing.M) {
	stack.RunIsolated("", func() error { return nil }, func() (err error) {
		options := stack.Options{Settings: map[string]any{"node.pool_size": 2, "gateway.allow_networks": []string{"127.0.0.1/32"}}}
		for _, prepare := range setupHooks {
			if err := prepare(&options); err != nil {
				return err
			}
		}
		if theStack, err = stack.Start(options); err != nil {
			return err
		}
		if m.Run() != 0 {
			err = errors.New("tests have failed")
		}
		err = errors.Join(err, theStack.Close())
		for _, cleanup := range cleanupHooks {
			err = errors.Join(err, cleanup())
		}
		return err
	})
}

// member is one key, with a client and a command line. Its methods fail the test on an error.
type member struct {
	*client.Client
	t      *testing.T
	ctx    context.Context
	secret string
}

// team is a new organisation. Its keys belong to no user.
type team struct {
	t    *testing.T
	ctx  context.Context
	name string
	// operator is an admin of the organisation "default".
	operator                           member
	admin, developer, approver, viewer member
}

// newTeam creates an organisation, whose sessions are deleted when the test ends. It does not
// call t.Parallel.
func newTeam(t *testing.T) *team {
	ctx, cancel := context.WithTimeout(context.Background(), stack.Scaled(testTimeout))
	t.Cleanup(func() {
		if cancel(); t.Failed() {
			t.Log(theStack.Logs(6))
		}
	})
	access, err := client.StackConfig(theStack.DataDir)
	require.NoError(t, err)
	created := &team{t: t, ctx: ctx, name: "team-" + strings.ToLower(rand.Text()[:8])}
	created.operator = created.memberWith(access.APIKey)
	_, err = created.operator.Organisations.CreateOrganisation(ctx, &v1.CreateOrganisationRequest{Name: created.name})
	require.NoError(t, err)
	created.admin, created.developer = created.key(&v1.CreateKeyRequest{Role: v1.Role_ROLE_ADMIN}), created.key(&v1.CreateKeyRequest{})
	created.approver, created.viewer = created.key(&v1.CreateKeyRequest{Role: v1.Role_ROLE_APPROVER}), created.key(&v1.CreateKeyRequest{Role: v1.Role_ROLE_VIEWER})
	t.Cleanup(func() {
		sessions, _ := client.Collect(created.admin.ListSessions(ctx, nil))
		for _, session := range sessions {
			_, _ = created.admin.Sessions.DeleteSession(ctx, &v1.DeleteSessionRequest{Session: session.GetId()})
		}
	})
	return created
}

// key creates another key in the team's organisation.
func (tm *team) key(request *v1.CreateKeyRequest) member {
	tm.t.Helper()
	if request.Organisation = tm.name; request.GetName() == "" {
		request.Name = "test"
	}
	created, err := tm.operator.Keys.CreateKey(tm.ctx, request)
	require.NoError(tm.t, err)
	return tm.memberWith(created.GetSecret())
}

// memberWith returns a member that uses an existing secret.
func (tm *team) memberWith(secret string) member {
	access, err := client.StackConfig(theStack.DataDir)
	require.NoError(tm.t, err)
	access.APIKey = secret
	c, err := client.New(access)
	require.NoError(tm.t, err)
	tm.t.Cleanup(func() { _ = c.Close() })
	return member{c, tm.t, tm.ctx, secret}
}

func (tm *team) eventually(check func(*assert.CollectT)) {
	tm.t.Helper()
	require.EventuallyWithT(tm.t, check, stack.Scaled(eventuallyTimeout), stack.Scaled(50*time.Millisecond))
}

// command prepares `coppice args...`.
func (m member) command(args ...string) *exec.Cmd {
	cmd := theStack.Command(m.ctx, args...)
	cmd.Env = append(cmd.Env, "COPPICE_API_KEY="+m.secret)
	return cmd
}

// coppice runs a command that must succeed, and returns its trimmed standard output.
func (m member) coppice(args ...string) string {
	m.t.Helper()
	var stderr strings.Builder
	cmd := m.command(args...)
	cmd.Stderr = &stderr
	stdout, err := cmd.Output()
	require.NoError(m.t, err, "coppice %s\n%s", strings.Join(args, " "), &stderr)
	return strings.TrimSpace(string(stdout))
}

// fails runs a command that must fail, and returns its output.
func (m member) fails(args ...string) string {
	m.t.Helper()
	output, err := m.command(args...).CombinedOutput()
	require.Error(m.t, err, "coppice %s\n%s", strings.Join(args, " "), output)
	return string(output)
}

// requireRefusal checks an error's code, and that its message matches a pattern.
func requireRefusal(t *testing.T, err error, code codes.Code, pattern string) {
	t.Helper()
	require.Error(t, err)
	assert.Equal(t, code.String(), status.Code(err).String(), "%v", err)
	assert.Regexp(t, "(?i)"+pattern, status.Convert(err).Message())
}

// errorOf drops a call's response.
func errorOf[Response any](_ Response, err error) error { return err }
