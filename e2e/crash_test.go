package e2e

import (
	"crypto/rand"
	mathrand "math/rand/v2"
	"syscall"
	"testing"
	"time"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/stack"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// parts are all the processes that make up a stack.
var parts = []string{"scheduler", "node", "redis", "snapshotter", "credentials", "gateway", "isolation", "storage", "vault"}

// step is a call to interrupt.
type step struct {
	name     string
	from, to v1.SessionState
	// call returns the sessions that it made.
	call func(s session, requestID, snapshot string) ([]*v1.Session, error)
}

var steps = []step{
	{"create", running, running, func(s session, requestID, _ string) ([]*v1.Session, error) {
		// This size misses the warm pool, so there is a start to interrupt.
		response, err := s.Sessions.CreateSession(s.ctx, &v1.CreateSessionRequest{RequestId: requestID, Size: &v1.Size{MemoryBytes: 256 * units.MiB}})
		return []*v1.Session{response.GetSession()}, err
	}},
	{"fork", running, running, func(s session, requestID, _ string) ([]*v1.Session, error) {
		response, err := s.Sessions.ForkSession(s.ctx, &v1.ForkSessionRequest{RequestId: requestID, Session: s.id, Count: 2})
		return response.GetSessions(), err
	}},
	{"suspend", running, suspended, func(s session, requestID, _ string) ([]*v1.Session, error) {
		return nil, errorOf(s.Sessions.SuspendSession(s.ctx, &v1.SuspendSessionRequest{RequestId: requestID, Session: s.id}))
	}},
	{"restore", suspended, running, func(s session, requestID, _ string) ([]*v1.Session, error) {
		return nil, errorOf(s.Sessions.RestoreSession(s.ctx, &v1.RestoreSessionRequest{RequestId: requestID, Session: s.id}))
	}},
	{"rollback", running, running, func(s session, requestID, snapshot string) ([]*v1.Session, error) {
		request := s.rollbackRequest(snapshot)
		request.RequestId = requestID
		return nil, errorOf(s.Sessions.RollbackSession(s.ctx, request))
	}},
}

// Each step is timed undisturbed, and then each part is killed at some point of that time.
func TestPromise5AnyPartCanBeKilledDuringAnyStep(t *testing.T) {
	r := exclusive(t)
	random := mathrand.New(mathrand.NewPCG(5, 5))
	for _, step := range steps {
		r.run(step.name, func(_ *testing.T, r *rig) {
			s := r.create()
			token, snapshot := s.mark(), s.storedSnapshot(full)
			attempt := func(s session, disturb func()) (took time.Duration) {
				if step.from == suspended {
					s.suspend()
					s.dropLocalSnapshots()
				}
				var made []*v1.Session
				requestID, done, began := rand.Text(), make(chan error, 1), time.Now()
				go func() {
					var err error
					made, err = step.call(s, requestID, snapshot)
					took = time.Since(began)
					done <- err
				}()
				disturb()
				if err := <-done; err != nil {
					s.t.Logf("the step failed, so it must be undone and work when repeated: %v", err)
					s.awaitState(step.from)
					s.awaitReadyNode()
					made, err = step.call(s, requestID, snapshot)
					require.NoError(s.t, err)
				}
				s.requireIntact(step.to, token, made)
				return took
			}

			usual := min(attempt(s, func() {}), attempt(s, func() {}))
			for _, part := range parts {
				r.run(part, func(t *testing.T, r *rig) {
					pid := r.runningPID(part)
					attempt(session{r, s.id}, func() {
						time.Sleep(time.Duration(random.Float64() * float64(usual)))
						require.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
					})
				})
			}
		})
	}
	r.requireNoOrphans()
}

// runningPID returns a part's process. A dead plugin starts again when it is next
// needed, so this gives the plugins of storage something to do.
func (r *rig) runningPID(part string) int {
	if !r.Runs(part) && (part == "storage" || part == "vault") {
		// The snapshotter needs the vault only until it has the data key.
		require.NoError(r.t, r.Signal(r.ctx, "snapshotter", syscall.SIGTERM))
		s := r.create()
		s.storedSnapshot(disk)
		s.remove()
	}
	pid, err := r.PID(r.ctx, part)
	require.NoError(r.t, err)
	return pid
}

// requireIntact checks that a step has left its sessions intact, and deletes those that it made.
func (s session) requireIntact(state v1.SessionState, token string, made []*v1.Session) {
	s.t.Helper()
	require.Equal(s.t, state.String(), s.get().GetState().String())
	require.ElementsMatch(s.t, append(idsOf(made), s.id), idsOf(s.sessions(nil)))
	if state == suspended {
		s.awaitSandboxes(0)
	}
	s.requireMark(token)
	s.awaitSandboxes(1)
	for _, one := range made {
		other := s.own(one.GetId())
		if one.GetParentSessionId() == s.id {
			other.requireMark(token)
		} else {
			other.sh("true")
		}
		other.awaitSandboxes(1)
		other.remove()
	}
}

// requireNoOrphans waits until the host has only the warm pool and sessions' sandboxes.
func (r *rig) requireNoOrphans() {
	r.t.Helper()
	wanted := append(idsOf(r.sessions(nil)), make([]string, poolSize)...)
	r.eventually(func(c *assert.CollectT) {
		all, err := r.Sandboxes()
		require.NoError(c, err)
		var owners []string
		for _, one := range all {
			owners = append(owners, one.SessionID)
		}
		assert.ElementsMatch(c, wanted, owners)
	})
}

func TestPromise6SandboxesOutliveTheServices(t *testing.T) {
	r := exclusive(t)
	awake, frozen := r.create(), r.create()
	tokens := map[session]string{awake: awake.mark(), frozen: frozen.mark()}
	frozen.pause()
	before := map[session]string{awake: awake.awaitSandboxes(1)[0].ID, frozen: frozen.awaitSandboxes(1)[0].ID}

	require.NoError(t, r.Signal(r.ctx, "node", syscall.SIGKILL))
	r.awaitReadyNode()
	awake.requireMark(tokens[awake])

	// The supervisor takes every service with it.
	require.NoError(t, r.Signal(r.ctx, "supervisor", syscall.SIGKILL))
	r.eventually(func(c *assert.CollectT) { assert.False(c, r.Runs("node") || r.Runs("supervisor")) })
	require.NoError(t, r.Up())

	assert.Equal(t, paused, frozen.get().GetState())
	for s, token := range tokens {
		s.requireMark(token)
		assert.Equal(t, before[s], s.awaitSandboxes(1)[0].ID)
	}
	r.requireNoOrphans()
}

func TestPromise6ASandboxOfADeletedSessionIsReaped(t *testing.T) {
	r := exclusive(t)
	orphan := r.create()
	start := startRequest(orphan.get())
	orphan.remove()
	start.Ref.Generation++
	node, _ := r.node()
	orphan.must(node.StartSandbox(r.ctx, start))
	orphan.awaitSandboxes(0)
	r.requireNoOrphans()
}

// freeze stops a part of the stack until thaw, or the end of the test.
func (r *rig) freeze(part string) (thaw func()) {
	pid := r.runningPID(part)
	require.NoError(r.t, syscall.Kill(pid, syscall.SIGSTOP))
	frozen := true
	thaw = func() {
		if frozen {
			frozen = false
			assert.NoError(r.t, syscall.Kill(pid, syscall.SIGCONT))
		}
	}
	r.t.Cleanup(thaw)
	return thaw
}

func TestASilentNodeFailsItsSessionsUntilItReturns(t *testing.T) {
	r := exclusive(t)
	r.reconfigure("scheduler.node_timeout", stack.Scaled(6*time.Second))
	awake, frozen, stored := r.create(), r.create(), r.create()
	tokens := map[session]string{awake: awake.mark(), frozen: frozen.mark()}
	stored.suspend()
	frozen.pause()

	thaw := r.freeze("node")
	for s := range tokens {
		assert.Regexp(t, "(?i)node", s.awaitState(failed).GetStateReason())
	}
	assert.Equal(t, suspended, stored.get().GetState())

	thaw()
	awake.awaitState(running)
	frozen.awaitState(paused)
	for s, token := range tokens {
		s.requireMark(token)
		s.awaitSandboxes(1)
	}
}

func TestDownAndUpKeepEverySessionAndLeaveNothing(t *testing.T) {
	r := exclusive(t)
	awake, frozen := r.create(), r.create()
	tokens := map[session]string{awake: awake.mark(), frozen: frozen.mark()}
	frozen.pause()

	// This shows that Down's check for leftovers can find something.
	present, err := r.Leftovers()
	require.NoError(t, err)
	for _, kind := range []string{"process", "mount", "namespace", "control group"} {
		assert.Regexp(t, `[\[ ]`+kind+" ", present)
	}

	require.NoError(t, r.Down())
	require.NoError(t, r.Up())
	for s, token := range tokens {
		assert.Equal(t, suspended, s.get().GetState())
		s.requireMark(token)
	}
}
