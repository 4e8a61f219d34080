package e2e

import (
	"crypto/rand"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"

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

	disk = v1.SnapshotKind_SNAPSHOT_KIND_DISK
	full = v1.SnapshotKind_SNAPSHOT_KIND_FULL
)

// session is a session that is deleted when the test ends. Its methods fail the
// test on an error.
type session struct {
	*rig
	id string
}

func (r *rig) create() session {
	r.t.Helper()
	return r.createWith(&v1.CreateSessionRequest{})
}

func (r *rig) createWith(request *v1.CreateSessionRequest) session {
	r.t.Helper()
	response, err := r.Sessions.CreateSession(r.ctx, request)
	require.NoError(r.t, err)
	return r.own(response.GetSession().GetId())
}

func (r *rig) own(id string) session {
	r.t.Cleanup(func() {
		if _, err := r.Sessions.DeleteSession(r.ctx, &v1.DeleteSessionRequest{Session: id}); status.Code(err) != codes.NotFound {
			assert.NoError(r.t, err, "delete %s", id)
		}
	})
	return session{r, id}
}

func (s session) must(_ any, err error) {
	s.t.Helper()
	require.NoError(s.t, err)
}

func (s session) get() *v1.Session {
	s.t.Helper()
	response, err := s.Sessions.GetSession(s.ctx, &v1.GetSessionRequest{Session: s.id})
	require.NoError(s.t, err)
	return response.GetSession()
}

func (s session) pause() {
	s.t.Helper()
	s.must(s.Sessions.PauseSession(s.ctx, &v1.PauseSessionRequest{Session: s.id}))
}

func (s session) resume() {
	s.t.Helper()
	s.must(s.Sessions.ResumeSession(s.ctx, &v1.ResumeSessionRequest{Session: s.id}))
}

func (s session) suspend() {
	s.t.Helper()
	s.must(s.Sessions.SuspendSession(s.ctx, &v1.SuspendSessionRequest{Session: s.id}))
}

func (s session) tryRestore() error {
	return errorOf(s.Sessions.RestoreSession(s.ctx, &v1.RestoreSessionRequest{Session: s.id}))
}

func (s session) restore() {
	s.t.Helper()
	require.NoError(s.t, s.tryRestore())
}

// remove deletes the session, and checks that nothing of it stays on the node.
func (s session) remove() {
	s.t.Helper()
	s.must(s.Sessions.DeleteSession(s.ctx, &v1.DeleteSessionRequest{Session: s.id}))
	refused(s.t, errorOf(s.Sessions.GetSession(s.ctx, &v1.GetSessionRequest{Session: s.id})), codes.NotFound, s.id)
	s.awaitSandboxes(0)
	s.eventually(func(c *assert.CollectT) { assert.NoDirExists(c, s.Volume("snapshots", s.id)) })
}

func (s session) snapshot(kind v1.SnapshotKind) string {
	s.t.Helper()
	response, err := s.Snapshots.CreateSnapshot(s.ctx, &v1.CreateSnapshotRequest{Session: s.id, Kind: kind})
	require.NoError(s.t, err)
	return response.GetSnapshot().GetId()
}

func (s session) storedSnapshot(kind v1.SnapshotKind) string {
	s.t.Helper()
	response, err := s.Snapshots.CreateSnapshot(s.ctx, &v1.CreateSnapshotRequest{Session: s.id, Kind: kind, WaitStored: true})
	require.NoError(s.t, err)
	require.Equal(s.t, v1.Durability_DURABILITY_STORED, response.GetSnapshot().GetDurability())
	return response.GetSnapshot().GetId()
}

// history is all of the session's snapshots, newest first.
func (s session) history() []*v1.Snapshot {
	s.t.Helper()
	all, err := client.Collect(s.ListSnapshots(s.ctx, &v1.ListSnapshotsRequest{Session: s.id}))
	require.NoError(s.t, err)
	return all
}

// snapshots is the history without the ticks, whose timing is unpredictable.
func (s session) snapshots() []*v1.Snapshot {
	s.t.Helper()
	return slices.DeleteFunc(s.history(), isTick)
}

func isTick(s *v1.Snapshot) bool { return s.GetCause() == v1.SnapshotCause_SNAPSHOT_CAUSE_SCHEDULE }

func (s session) rollbackRequest(snapshot string) *v1.RollbackSessionRequest {
	return &v1.RollbackSessionRequest{Session: s.id, Point: &v1.RollbackSessionRequest_Snapshot{Snapshot: snapshot}}
}

func (s session) rollback(snapshot string) *v1.RollbackSessionResponse {
	s.t.Helper()
	response, err := s.Sessions.RollbackSession(s.ctx, s.rollbackRequest(snapshot))
	require.NoError(s.t, err)
	return response
}

func (s session) fork(count uint32) []session {
	s.t.Helper()
	response, err := s.Sessions.ForkSession(s.ctx, &v1.ForkSessionRequest{Session: s.id, Count: count})
	require.NoError(s.t, err)
	require.Len(s.t, response.GetSessions(), int(count))
	var children []session
	for _, child := range response.GetSessions() {
		children = append(children, s.own(child.GetId()))
	}
	return children
}

func bash(script string) *v1.Command { return &v1.Command{Args: []string{"bash", "-c", script}} }

// exec runs a command to its end, and returns both its outputs, trimmed.
func (s session) exec(command *v1.Command) (string, *v1.Exit) {
	s.t.Helper()
	var output strings.Builder
	result, err := s.Run(s.ctx, s.id, command, client.Streams{Stdout: &output, Stderr: &output})
	require.NoError(s.t, err, "%q", command.GetArgs())
	return strings.TrimSpace(output.String()), result.Exit
}

// sh runs a script that must succeed.
func (s session) sh(script string) string {
	s.t.Helper()
	output, exit := s.exec(bash(script))
	require.Zero(s.t, exit.GetCode(), "%s\n%s", script, output)
	return output
}

func (s session) start(command *v1.Command) string {
	s.t.Helper()
	process, err := s.Start(s.ctx, s.id, command)
	require.NoError(s.t, err)
	return process.GetId()
}

// awaitScript waits until a script succeeds.
func (s session) awaitScript(script string) {
	s.t.Helper()
	require.NoError(s.t, stack.Eventually(s.ctx, settleTime, func() error {
		if output, exit := s.exec(bash(script)); exit.GetCode() != 0 {
			return fmt.Errorf("%s: exit code %d: %s", script, exit.GetCode(), output)
		}
		return nil
	}))
}

func (s session) awaitState(state v1.SessionState) *v1.Session {
	s.t.Helper()
	s.eventually(func(c *assert.CollectT) {
		response, err := s.Sessions.GetSession(s.ctx, &v1.GetSessionRequest{Session: s.id})
		require.NoError(c, err)
		assert.Equal(c, state.String(), response.GetSession().GetState().String(), response.GetSession().GetStateReason())
	})
	return s.get()
}

// awaitSandboxes waits until the host shows that many sandboxes of the session.
func (s session) awaitSandboxes(count int) (found []stack.Sandbox) {
	s.t.Helper()
	s.eventually(func(c *assert.CollectT) {
		var err error
		found, err = s.SandboxesOf(s.id)
		require.NoError(c, err)
		assert.Len(c, found, count)
	})
	return found
}

// crash kills the session's sandbox from the host.
func (s session) crash() {
	s.t.Helper()
	pids := s.awaitSandboxes(1)[0].PIDs
	require.NotEmpty(s.t, pids)
	signalSandbox(pids, syscall.SIGKILL)
}

// dropLocalSnapshots makes the node fetch the session's snapshots, as another node would.
func (s session) dropLocalSnapshots() {
	s.t.Helper()
	require.NoError(s.t, os.RemoveAll(s.Volume("snapshots", s.id)))
}

const tokenServer = `
import os, socket
token, server = os.environ["TOKEN"].encode(), socket.create_server(("127.0.0.1", 7000))
while True:
    with server.accept()[0] as caller:
        caller.sendall(token)
`

// mark gives the session a token to keep, in a process and in a file that is not synced.
func (s session) mark() (token string) {
	s.t.Helper()
	token = rand.Text()
	s.start(&v1.Command{Args: []string{"python3", "-S", "-c", tokenServer}, Env: map[string]string{"TOKEN": token}})
	s.awaitScript("cat </dev/tcp/127.0.0.1/7000 >mark")
	return token
}

// requireMark checks that both memory and disk have the token.
func (s session) requireMark(token string) {
	s.t.Helper()
	require.Equal(s.t, token+token, s.sh("cat - mark </dev/tcp/127.0.0.1/7000"))
}
