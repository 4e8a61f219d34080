package core

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

func (r *rig) crash(id string) {
	ref := r.read(id).Sandbox()
	r.node.with(func() { require.NoError(r.t, r.node.set(ref, nodev1.SandboxState_SANDBOX_STATE_ENDED)) })
	r.report()
}

// failStarts crashes a session, and has so many attempts at its recovery fail.
func (r *rig) failStarts(id string, count uint32) *store.Session {
	left := count
	r.node.with(func() {
		r.node.after = func(method string) error {
			if method != "StartSandbox" || left == 0 {
				return nil
			}
			left--
			return errInjected
		}
	})
	r.crash(id)
	for attempt := uint32(1); ; attempt++ {
		session := r.awaitSession(id, func(s *store.Session) bool { return s.Record.GetLastGeneration() > uint64(attempt) })
		if session.Record.GetRecovery() == nil {
			return session
		}
		r.retryRecoveryNow(id)
	}
}

func TestRecoveryBootsTheDiskIfTheCheckpointDoesNotStart(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	r.node.with(func() { r.node.disk = "unchanged" })
	r.tick(id, true)
	session := r.failStarts(id, 2)
	assert.Contains(t, session.GetStateReason(), "its disk as it was then")
	r.requireSettled(id, state.Running, 2)
}

func TestOnlyACallersPauseOutlastsCrashes(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	crash := func() *store.Session {
		before := r.read(id).GetGeneration()
		r.crash(id)
		return r.awaitSession(id, func(s *store.Session) bool { return s.GetGeneration() > before })
	}
	_, err := r.Sessions.Pause(t.Context(), org, &coppicev1.PauseSessionRequest{Session: id})
	require.NoError(t, err)
	for range 2 {
		session := crash()
		assert.Equal(t, state.Paused, session.GetState())
		assert.False(t, state.Of(session).PausedByNode())
	}
	_, err = r.Sessions.Resume(t.Context(), org, &coppicev1.ResumeSessionRequest{Session: id})
	require.NoError(t, err)
	assert.Equal(t, state.Running, crash().GetState())
}

func TestANodeIsNotDrainedWhileItHasACrashedDisk(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	r.node.onCall("TakeSnapshot", 1, func() error { return errInjected })
	r.crash(id)
	r.awaitSession(id, func(s *store.Session) bool { return s.GetState() == state.Failed })
	_, err := r.Drainer.Drain(t.Context(), &coppicev1.DrainNodeRequest{Node: "n"})
	assert.ErrorContains(t, err, id)
}

func TestRecoveryIsGivenUpWithTheReason(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	session := r.failStarts(id, state.MaxRecoveryAttempts)
	assert.Equal(t, state.Failed, session.GetState())
	assert.Contains(t, session.GetStateReason(), "injected")

	_, err := r.Sessions.Restore(t.Context(), org, &coppicev1.RestoreSessionRequest{Session: id})
	require.NoError(t, err)
	r.requireSettled(id, state.Running, 1)
}

func TestHoursOfWorkAreNotGivenUpForAnOldCheckpoint(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{OnCrash: coppicev1.CrashPolicy_CRASH_POLICY_CHECKPOINT})
	r.node.with(func() { r.node.clock = time.Now().Add(-2 * time.Hour) })
	r.tick(id, true)
	r.node.with(func() { r.node.clock = time.Time{} })
	assert.Contains(t, r.failStarts(id, 0).GetStateReason(), "its disk as it was then")
}

// retryRecoveryNow skips the wait before a session's next recovery attempt.
func (r *rig) retryRecoveryNow(id string) {
	r.edit(id, func(session *store.Session) {
		session.Record.Recovery.AttemptTime = timestamppb.New(time.Now().Add(-time.Second))
	})
	require.NoError(r.t, r.Reconciler.ProcessDeadlines(r.t.Context(), org))
}

func TestALeavingNodeIsNotReleasedWhileItHasACrashedDisk(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	r.node.onCall("TakeSnapshot", 1, func() error { return errInjected })
	r.crash(id)
	r.awaitSession(id, func(s *store.Session) bool { return s.GetState() == state.Failed })
	require.NoError(t, r.fleet.SetDraining(t.Context(), "n", true))
	released := func() bool { return r.Drainer.ContinueHandover("n", "handover") == "handover" }
	// That is longer than one attempt at a drain takes.
	assert.Never(t, released, 3*time.Second, 50*time.Millisecond)

	r.report()
	assert.Eventually(t, released, time.Minute, 50*time.Millisecond)
}
