package lifecycle

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

func (r *rig) crash(id string) {
	ref := r.read(id).Sandbox()
	r.node.alter(func() { require.NoError(r.t, r.node.set(ref, nodev1.SandboxState_SANDBOX_STATE_ENDED)) })
	r.report()
}

// failStarts crashes a session, and has so many attempts at its recovery fail.
func (r *rig) failStarts(id string, count uint32) *store.Session {
	left := count
	r.node.alter(func() {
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
		require.NoError(r.t, r.attemptRecovery(r.t.Context(), session))
	}
}

func TestACheckpointThatDoesNotRunGivesWayToTheDisk(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	r.node.alter(func() { r.node.disk = "unchanged" })
	r.tick(id, true)
	session := r.failStarts(id, checkpointAttempts)
	assert.Contains(t, session.GetStateReason(), "its disk as it was then")
	r.requireSettled(id, running, 2)
}

func TestOnlyACallersPauseOutlastsCrashes(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	crash := func() *store.Session {
		before := r.read(id).GetGeneration()
		r.crash(id)
		return r.awaitSession(id, func(s *store.Session) bool { return s.GetGeneration() > before })
	}
	_, err := r.Pause(t.Context(), org, &coppicev1.PauseSessionRequest{Session: id})
	require.NoError(t, err)
	for range 2 {
		session := crash()
		assert.Equal(t, paused, session.GetState())
		assert.False(t, held(session))
	}
	_, err = r.Resume(t.Context(), org, &coppicev1.ResumeSessionRequest{Session: id})
	require.NoError(t, err)
	assert.Equal(t, running, crash().GetState())
}

func TestANodeIsNotDrainedWhileItHasACrashedDisk(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	r.node.onCall("TakeSnapshot", 1, func() error { return errInjected })
	r.crash(id)
	r.awaitSession(id, func(s *store.Session) bool { return s.GetState() == failed })
	_, err := r.Drain(t.Context(), &coppicev1.DrainNodeRequest{Node: "n"})
	assert.ErrorContains(t, err, id)
}

func TestRecoveryIsGivenUpWithTheReason(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	session := r.failStarts(id, maxAttempts)
	assert.Equal(t, failed, session.GetState())
	assert.Contains(t, session.GetStateReason(), "injected")

	_, err := r.Restore(t.Context(), org, &coppicev1.RestoreSessionRequest{Session: id})
	require.NoError(t, err)
	r.requireSettled(id, running, 1)
}

func TestHoursOfWorkAreNotGivenUpForAnOldCheckpoint(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{OnCrash: coppicev1.CrashPolicy_CRASH_POLICY_CHECKPOINT})
	r.node.alter(func() { r.node.clock = time.Now().Add(-2 * time.Hour) })
	r.tick(id, true)
	r.node.alter(func() { r.node.clock = time.Time{} })
	assert.Contains(t, r.failStarts(id, 0).GetStateReason(), "its disk as it was then")
}
