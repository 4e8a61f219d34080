package e2e

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/client"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// crashAndReturn kills the sandbox, and returns the event of the session's recovery.
func (s session) crashAndReturn() (recovered *v1.Event) {
	s.t.Helper()
	before := s.get()
	s.crash()
	s.eventually(func(c *assert.CollectT) { assert.Greater(c, s.get().GetGeneration(), before.GetGeneration()) })
	assert.NotEqual(s.t, before.GetEpoch(), s.get().GetEpoch())
	events, err := client.Collect(s.WatchEvents(s.ctx, &v1.WatchEventsRequest{Session: s.id}))
	require.NoError(s.t, err)
	require.Equal(s.t, v1.EventType_EVENT_TYPE_RECOVERED.String(), events[len(events)-1].GetType().String())
	return events[len(events)-1]
}

// crashForGood kills the sandbox until it is no longer started again.
func (s session) crashForGood() {
	s.t.Helper()
	for range 3 {
		s.crashAndReturn()
	}
	s.crash()
	s.eventually(func(c *assert.CollectT) { assert.Contains(c, s.get().GetStateReason(), "not started again") })
}

func (r *rig) createWithoutFullTicks() session {
	r.t.Helper()
	return r.createWith(&v1.CreateSessionRequest{SnapshotSchedule: &v1.SnapshotSchedule{FullInterval: durationpb.New(0)}})
}

func TestACrashedSessionComesBackFromItsNewestCheckpoint(t *testing.T) {
	s := shared(t).createWithoutFullTicks()
	s.snapshot(full)
	token, began := s.mark(), time.Now()
	checkpoint := s.snapshot(full)
	s.sh("echo later >file")
	newer := s.snapshot(disk)
	s.sh("echo last >file; sync")

	event := s.crashAndReturn()
	assert.Equal(t, checkpoint, event.GetSnapshotId())
	assert.Positive(t, event.GetRewound().AsDuration())
	assert.Less(t, event.GetRewound().AsDuration(), time.Since(began))
	assert.Regexp(t, "(?i)sandbox.*(ended|crashed|killed).*lacks the last", event.GetMessage())
	s.requireMark(token)
	s.sh("test ! -e file")
	s.awaitSandboxes(1)

	kept := s.snapshots()
	wreck := kept[slices.IndexFunc(kept, func(one *v1.Snapshot) bool { return one.GetCause() == v1.SnapshotCause_SNAPSHOT_CAUSE_CRASH })].GetId()
	assert.Contains(t, event.GetMessage(), wreck)
	for snapshot, want := range map[string]string{newer: "later", wreck: "last"} {
		s.rollback(snapshot)
		assert.Equal(t, want, s.sh("cat file"))
	}
}

func TestWithoutACheckpointACrashedSessionBootsItsDisk(t *testing.T) {
	s := shared(t).createWithoutFullTicks()
	token := s.mark()
	s.sh("sync")
	assert.Contains(t, s.crashAndReturn().GetMessage(), "no process survived")
	assert.Equal(t, token, s.sh("! pgrep python3 && cat mark"))
}

func TestAForkThatCrashesComesBackFromWhereItWasForked(t *testing.T) {
	parent := shared(t).createWithoutFullTicks()
	token := parent.mark()
	child := parent.fork(1)[0]
	child.crashAndReturn()
	child.requireMark(token)
}

func TestACrashLoopStopsWithTheReason(t *testing.T) {
	s := shared(t).createWithoutFullTicks()
	s.sh("echo kept >file; sync")
	s.crashForGood()
	assert.Regexp(t, "(?i)sandbox.*(ended|crashed|killed).*4 crashes", s.awaitState(failed).GetStateReason())
	refused(t, errorOf(s.Run(s.ctx, s.id, bash("true"), client.Streams{})), codes.FailedPrecondition, "restore")

	s.restore()
	assert.Equal(t, "kept", s.sh("cat file"))
	s.crashAndReturn()
}
