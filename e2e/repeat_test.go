package e2e

import (
	"crypto/rand"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/rpc"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// uniqueLabels picks out one test's sessions on a shared stack.
func uniqueLabels() map[string]string { return map[string]string{"test": rand.Text()} }

// raced makes one call several times at once and once more, and returns the one answer.
func raced[Answer any](t *testing.T, call func() (Answer, error)) Answer {
	t.Helper()
	answers, errs := make([]Answer, 5), make([]error, 5)
	var calls sync.WaitGroup
	for i := 1; i < len(answers); i++ {
		calls.Go(func() { answers[i], errs[i] = call() })
	}
	calls.Wait()
	answers[0], errs[0] = call()
	for i := range answers {
		require.NoError(t, errs[i])
		require.Equal(t, answers[0], answers[i])
	}
	return answers[0]
}

func idsOf(sessions []*v1.Session) (ids []string) {
	for _, one := range sessions {
		ids = append(ids, one.GetId())
	}
	return ids
}

func TestPromise5ARequestIDTakesEffectOnce(t *testing.T) {
	r, labels, id := shared(t), uniqueLabels(), rand.Text()
	s := r.own(raced(t, func() (string, error) {
		response, err := r.Sessions.CreateSession(r.ctx, &v1.CreateSessionRequest{RequestId: id + "create", Labels: labels})
		return response.GetSession().GetId(), err
	}))
	assert.Len(t, r.sessions(labels), 1)

	snapshot := raced(t, func() (string, error) {
		response, err := r.Snapshots.CreateSnapshot(r.ctx, &v1.CreateSnapshotRequest{RequestId: id + "snapshot", Session: s.id, Kind: full})
		return response.GetSnapshot().GetId(), err
	})
	assert.Len(t, s.snapshots(), 1)

	process := raced(t, func() (string, error) {
		response, err := r.Processes.StartProcess(r.ctx, &v1.StartProcessRequest{RequestId: id + "start", Session: s.id, Command: bash("echo once >>log")})
		return response.GetProcess().GetId(), err
	})
	s.must(r.Attach(r.ctx, s.id, process, nil, client.Streams{}))
	assert.Equal(t, "once", s.sh("cat log"))

	for _, child := range raced(t, func() ([]string, error) {
		response, err := r.Sessions.ForkSession(r.ctx, &v1.ForkSessionRequest{RequestId: id + "fork", Session: s.id, Count: 2})
		return idsOf(response.GetSessions()), err
	}) {
		r.own(child)
	}
	assert.Len(t, r.sessions(labels), 3)

	rollback := s.rollbackRequest(snapshot)
	rollback.RequestId = id + "rollback"
	raced(t, func() (string, error) {
		response, err := r.Sessions.RollbackSession(r.ctx, rollback)
		return response.GetUndoSnapshotId(), err
	})
	s.sh("touch since")
	s.must(r.Sessions.RollbackSession(r.ctx, rollback))
	s.sh("test -e since")

	suspend := &v1.SuspendSessionRequest{RequestId: id + "suspend", Session: s.id}
	s.must(r.Sessions.SuspendSession(r.ctx, suspend))
	s.restore()
	s.must(r.Sessions.SuspendSession(r.ctx, suspend))
	assert.Equal(t, running, s.get().GetState(), "a late repeat suspended the session again")

	raced(t, func() (any, error) {
		return nil, errorOf(r.Sessions.DeleteSession(r.ctx, &v1.DeleteSessionRequest{RequestId: id + "delete", Session: s.id}))
	})
}

func TestPromise5ARequestIDServesOneRequest(t *testing.T) {
	r, id, other := shared(t), rand.Text(), uniqueLabels()
	s := r.createWith(&v1.CreateSessionRequest{RequestId: id})
	refused(t, errorOf(r.Sessions.CreateSession(r.ctx, &v1.CreateSessionRequest{RequestId: id, Labels: other})), codes.InvalidArgument, "request.id")
	refused(t, errorOf(r.Sessions.DeleteSession(r.ctx, &v1.DeleteSessionRequest{RequestId: id, Session: s.id})), codes.InvalidArgument, "request.id")
	assert.Empty(t, r.sessions(other))
	assert.Equal(t, running, s.get().GetState())
}

func TestPromise4RacingStepsLeaveOneSandbox(t *testing.T) {
	s := shared(t).create()
	token, snapshot := s.mark(), s.snapshot(full)
	var calls sync.WaitGroup
	for range 2 {
		for _, call := range []func() error{
			s.tryRestore,
			func() error {
				return errorOf(s.Sessions.SuspendSession(s.ctx, &v1.SuspendSessionRequest{Session: s.id}))
			},
			func() error { return errorOf(s.Sessions.PauseSession(s.ctx, &v1.PauseSessionRequest{Session: s.id})) },
			func() error { return errorOf(s.Sessions.RollbackSession(s.ctx, s.rollbackRequest(snapshot))) },
		} {
			calls.Go(func() {
				err := call()
				assert.Contains(t, []codes.Code{codes.OK, codes.FailedPrecondition}, status.Code(err), "%v", err)
			})
		}
	}
	calls.Wait()
	s.requireMark(token)
	s.awaitSandboxes(1)
}

// node connects to the stack's node as a scheduler would.
func (r *rig) node() (nodev1.SandboxServiceClient, guestv1.WorkServiceClient) {
	conn, err := rpc.Dial(r.Config.Node.Listen)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { _ = conn.Close() })
	return nodev1.NewSandboxServiceClient(conn), guestv1.NewWorkServiceClient(conn)
}

// startRequest is what a scheduler would ask of a node for a session.
func startRequest(s *v1.Session) *nodev1.StartSandboxRequest {
	return &nodev1.StartSandboxRequest{
		Ref:      &nodev1.SandboxRef{Organisation: s.GetOrganisation(), SessionId: s.GetId(), Generation: s.GetGeneration()},
		Size:     s.GetSize(),
		Template: &nodev1.Template{Digest: strings.TrimPrefix(s.GetTemplateDigest(), "sha256:")},
	}
}

func TestPromise4AStaleGenerationIsRefused(t *testing.T) {
	s := shared(t).create()
	token, old := s.mark(), s.get()
	s.rollback(s.snapshot(full))
	s.awaitSandboxes(1)
	node, guest := s.node()
	start := startRequest(old)
	stale := start.GetRef()

	s.eventually(func(c *assert.CollectT) {
		assert.Equal(c, codes.NotFound, status.Code(errorOf(node.GetSandbox(s.ctx, &nodev1.GetSandboxRequest{Ref: stale}))))
	})
	refused(t, errorOf(node.StartSandbox(s.ctx, start)), codes.Aborted, "stale")
	refused(t, errorOf(node.ResumeSandbox(s.ctx, &nodev1.ResumeSandboxRequest{Ref: stale})), codes.Aborted, "stale")
	refused(t, errorOf(node.PauseSandbox(s.ctx, &nodev1.PauseSandboxRequest{Ref: stale})), codes.NotFound, "generation")
	list := func(generation uint64) error {
		return errorOf(guest.ListProcesses(rpc.WithSandbox(s.ctx, s.id, generation), &guestv1.ListProcessesRequest{}))
	}
	refused(t, list(old.GetGeneration()), codes.Unavailable, "stale")
	require.NoError(t, list(s.get().GetGeneration()))

	s.must(node.DestroySandbox(s.ctx, &nodev1.DestroySandboxRequest{Ref: stale}))
	s.requireMark(token)
	s.awaitSandboxes(1)
}
