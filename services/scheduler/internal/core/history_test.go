package core

import (
	"crypto/rand"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func (r *rig) rollback(id, snapshot string) {
	_, err := r.Sessions.Rollback(r.t.Context(), org, &coppicev1.RollbackSessionRequest{Session: id, Point: &coppicev1.RollbackSessionRequest_Snapshot{Snapshot: snapshot}})
	require.NoError(r.t, err)
}

func (r *rig) find(id string, at time.Time, fullOnly bool) (string, error) {
	found, err := r.Snapshots.Find(r.t.Context(), org, &coppicev1.FindSnapshotRequest{Session: id, Time: timestamppb.New(at), FullOnly: fullOnly})
	return found.GetId(), err
}

// command runs a command with undo.
func (r *rig) command(id, line string, writes bool) {
	require.NoError(r.t, r.Sessions.BeforeCommand(r.t.Context(), org, id, "", line, true))
	if writes {
		r.node.with(func() { r.node.disk = rand.Text() })
	}
}

func (r *rig) undo(id string) *coppicev1.UndoCommandResponse {
	undone, err := r.Sessions.Undo(r.t.Context(), org, &coppicev1.UndoCommandRequest{Session: id})
	require.NoError(r.t, err)
	return undone
}

func TestAfterAWeekOnlyWhatIsNamedOrNeededIsLeft(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	r.tick(id, true)
	named, err := r.Sessions.Snapshot(t.Context(), org, &coppicev1.CreateSnapshotRequest{Session: id, Name: "named"})
	require.NoError(t, err)
	r.tick(id, false)
	forked, err := r.Sessions.Fork(t.Context(), org, "", &coppicev1.ForkSessionRequest{Session: id})
	require.NoError(t, err)
	r.command(id, "rm", true)
	undoPoint := r.read(id).GetHeadSnapshotId()
	r.tick(id, true)
	checkpoint := r.tick(id, true)
	r.tick(id, false)
	head := r.tick(id, false)

	parents := func() map[string]string {
		require.NoError(t, r.Snapshots.Prune(t.Context(), r.read(id), time.Now().Add(8*24*time.Hour)))
		require.Eventually(t, func() bool { return len(r.history(id).ToStore(time.Now().Add(2*time.Hour))) == 0 }, time.Minute, time.Millisecond)
		found := map[string]string{}
		for _, s := range r.history(id) {
			found[s.GetSnapshot().GetId()] = s.GetSnapshot().GetParentSnapshotId()
		}
		return found
	}
	fork := forked.GetSnapshot().GetId()
	assert.Equal(t, map[string]string{head: checkpoint, checkpoint: undoPoint, undoPoint: fork, fork: named.GetId(), named.GetId(): ""}, parents())
	assert.Equal(t, head, r.read(id).GetStoredSnapshotId())

	require.NoError(t, r.Sessions.Delete(t.Context(), org, &coppicev1.DeleteSessionRequest{Session: forked.GetSessions()[0].GetId()}))
	assert.ElementsMatch(t, []string{head, checkpoint, undoPoint, named.GetId()}, slices.Collect(maps.Keys(parents())))
}

func TestATimeFindsWhatTheSessionDescendedFromThen(t *testing.T) {
	r := newRig(t)
	id, now := r.create(&coppicev1.CreateSessionRequest{}), time.Now()
	tickAt := func(minutes time.Duration, full bool) string {
		r.node.with(func() { r.node.clock = now.Add(minutes * time.Minute) })
		return r.tick(id, full)
	}
	first, second, third := tickAt(-30, true), tickAt(-20, false), tickAt(-10, true)
	r.node.with(func() { r.node.clock = now })
	r.rollback(id, second)

	for _, c := range []struct {
		minutes  time.Duration
		fullOnly bool
		want     string
	}{{-25, false, first}, {-20, false, second}, {-15, true, first}, {-5, false, third}, {5, false, second}, {5, true, first}} {
		found, err := r.find(id, now.Add(c.minutes*time.Minute), c.fullOnly)
		require.NoError(t, err)
		assert.Equal(t, c.want, found, "%+v", c)
	}
	_, err := r.find(id, now.Add(-time.Hour), false)
	assert.Equal(t, codes.NotFound, status.Code(err))
	assert.ErrorContains(t, err, first)
}

func TestUndoTakesBackTheCommandsThatWroteOneByOne(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	r.node.with(func() { r.node.disk = "template" })
	r.command(id, "make", true)
	r.command(id, "ls", false)
	r.tick(id, false)
	r.command(id, "rm", true)
	r.command(id, "cat", false)
	r.command(id, "pwd", false)
	assert.Len(t, r.history(id), 4)

	undone := r.undo(id)
	assert.Equal(t, "rm", undone.GetSnapshot().GetBeforeCommand())
	r.rollback(id, undone.GetRedoSnapshotId())
	assert.Equal(t, "rm", r.undo(id).GetSnapshot().GetBeforeCommand())
	r.command(id, "ls", false)
	assert.Equal(t, "make", r.undo(id).GetSnapshot().GetBeforeCommand())
	_, err := r.Sessions.Undo(t.Context(), org, &coppicev1.UndoCommandRequest{Session: id})
	assert.Equal(t, codes.FailedPrecondition, status.Code(err))
}

func TestPruningKeepsTheLastCommandThatWrote(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	r.node.with(func() { r.node.disk = "template" })
	r.command(id, "rm", true)
	for range 3 {
		r.command(id, "ls", false)
		r.tick(id, true)
	}
	require.NoError(t, r.Snapshots.Prune(t.Context(), r.read(id), time.Now().Add(8*24*time.Hour)))
	assert.Equal(t, "rm", r.undo(id).GetSnapshot().GetBeforeCommand())
}

func TestASnapshotsAgeCountsFromTheNextChange(t *testing.T) {
	r := newRig(t)
	id, now := r.create(&coppicev1.CreateSessionRequest{}), time.Now()
	r.node.with(func() { r.node.clock = now.Add(-30 * 24 * time.Hour) })
	asleep := r.tick(id, false)
	r.node.with(func() { r.node.clock = now })
	r.tick(id, false)
	require.NoError(t, r.Snapshots.Prune(t.Context(), r.read(id), now.Add(24*time.Hour)))
	found, err := r.find(id, now.Add(-10*time.Minute), false)
	require.NoError(t, err)
	assert.Equal(t, asleep, found)
}

func TestARollbackSavesTheDiskIfTheMemoryCannotBeSaved(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	target := r.tick(id, false)
	r.node.onCall("TakeSnapshot", 1, func() error { return status.Error(codes.FailedPrecondition, "cannot be saved") })
	r.rollback(id, target)
	left := r.history(id)[0].GetSnapshot()
	assert.Equal(t, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_ROLLBACK, left.GetCause())
	assert.Equal(t, coppicev1.SnapshotKind_SNAPSHOT_KIND_DISK, left.GetKind())
}
