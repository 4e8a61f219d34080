package core

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

func (r *rig) write(id, disk string) {
	home, _ := r.nodesOf(id)
	home.with(func() { home.disk = disk })
}

func (r *rig) diskOf(id string) string {
	disk, err := r.Snapshots.CurrentDiskID(r.t.Context(), r.read(id))
	require.NoError(r.t, err)
	return disk
}

func (r *rig) suspend(id string) {
	_, err := r.Sessions.Suspend(r.t.Context(), org, &coppicev1.SuspendSessionRequest{Session: id})
	require.NoError(r.t, err)
}

func (r *rig) restore(id string) {
	_, err := r.Sessions.Restore(r.t.Context(), org, &coppicev1.RestoreSessionRequest{Session: id})
	require.NoError(r.t, err)
}

// loseWritesOf runs do, and then puts a session's record back as it was, as a Redis failover can.
func (r *rig) loseWritesOf(id string, do func()) {
	before := r.read(id)
	do()
	r.edit(id, func(session *store.Session) { session.Record, session.Session = before.Record, before.Session })
}

func TestALostNodesSessionComesBackFromStorageAndItsLastDiskIsKept(t *testing.T) {
	r := newFleetRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	home, other := r.nodesOf(id)
	r.write(id, "stored")
	_, err := r.Sessions.Snapshot(t.Context(), org, &coppicev1.CreateSnapshotRequest{Session: id, WaitStored: true})
	require.NoError(t, err)
	r.write(id, "only on the node")

	r.silence(home)
	assert.Equal(t, state.NodeSilent, state.Of(r.read(id)).Failure)
	r.retryRecoveryNow(id)
	session := r.awaitSession(id, func(s *store.Session) bool { return s.GetState() == state.Running })
	assert.Equal(t, other.id, session.GetNode())
	assert.Equal(t, "stored", r.diskOf(id))
	assert.True(t, session.GetUnreportedLoss().GetFilesLost())

	assert.Empty(t, r.reportFrom(home).GetOwned(), "the old sandbox must stay frozen")
	assert.Len(t, r.reportFrom(other).GetOwned(), 1)
	r.requireSettled(id, state.Running, 2)
	assert.Equal(t, "only on the node", r.history(id)[0].GetInfo().GetDiskId())
}

func TestANodeThatReturnsInTimeKeepsItsSession(t *testing.T) {
	r := newFleetRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	home, _ := r.nodesOf(id)
	_, err := r.Sessions.Pause(t.Context(), org, &coppicev1.PauseSessionRequest{Session: id})
	require.NoError(t, err)
	r.silence(home)
	require.Equal(t, state.Failed, r.read(id).GetState())

	r.reportFrom(home)
	session := r.awaitSession(id, func(s *store.Session) bool { return s.GetState() == state.Paused })
	assert.Equal(t, state.ByCaller, state.Of(session).Pause)
	assert.EqualValues(t, 1, session.GetGeneration())
	assert.Len(t, r.reportFrom(home).GetOwned(), 1)
}

func TestAStartMovesOnFromAFullNode(t *testing.T) {
	r := newFleetRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	home, other := r.nodesOf(id)
	r.write(id, "work")
	r.suspend(id)
	home.with(func() { home.full = true })
	r.restore(id)
	assert.Equal(t, other.id, r.read(id).GetNode())
	assert.Equal(t, "work", r.diskOf(id))
	r.requireSettled(id, state.Running, 1)
}

func TestARestoreAdoptsTheSandboxOfARestoreThatRedisHasLost(t *testing.T) {
	r := newFleetRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	r.suspend(id)
	r.loseWritesOf(id, func() {
		r.restore(id)
		r.write(id, "since the lost restore")
	})
	r.restore(id)
	assert.Equal(t, "since the lost restore", r.diskOf(id))
	r.requireSettled(id, state.Running, 1)
}

func TestARollbackSavesTheSandboxOfARestoreThatRedisHasLost(t *testing.T) {
	r := newFleetRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	r.write(id, "suspended")
	r.suspend(id)
	r.loseWritesOf(id, func() {
		r.restore(id)
		r.write(id, "since the lost restore")
	})
	r.rollback(id, r.read(id).GetHeadSnapshotId())
	assert.Equal(t, "suspended", r.diskOf(id))
	r.requireSettled(id, state.Running, 2)
	assert.Equal(t, "since the lost restore", r.history(id)[0].GetInfo().GetDiskId())
}

func TestASuspendThatRedisHasLostIsReadFromTheBucket(t *testing.T) {
	r := newFleetRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	r.write(id, "work")
	r.loseWritesOf(id, func() { r.suspend(id) })
	r.report()
	session := r.awaitSession(id, func(s *store.Session) bool { return s.GetState() != state.Running })
	require.Equal(t, state.Suspended, session.GetState())
	r.restore(id)
	assert.Equal(t, "work", r.diskOf(id))
}

func TestAMoveThatFailsAtAnyStepLeavesTheSessionWhereItWas(t *testing.T) {
	for _, call := range []string{"PauseSandbox", "TakeSnapshot", "StoreSnapshot", "StartSandbox"} {
		t.Run(call, func(t *testing.T) {
			r := newFleetRig(t)
			id := r.create(&coppicev1.CreateSessionRequest{})
			home, other := r.nodesOf(id)
			move := func() error {
				_, _, err := r.Runner.Change(t.Context(), idempotency.NoKey(org), id, (*lifecycle.Plan).Move)
				return err
			}
			failing := home
			if call == "StartSandbox" {
				failing = other
			}
			failing.onCall(call, 1, func() error { return errInjected })
			r.write(id, "work")
			require.Equal(t, codes.DataLoss, status.Code(move()))
			r.requireSettled(id, state.Running, 0)
			assert.Equal(t, home.id, r.read(id).GetNode())

			require.NoError(t, move())
			r.requireSettled(id, state.Running, 1)
			assert.Equal(t, other.id, r.read(id).GetNode())
			assert.Equal(t, "work", r.diskOf(id))
			assert.EqualValues(t, 1, r.read(id).GetEpoch(), "output cursors stay valid")
		})
	}
}

func TestADrainKeepsAPauseAndItsCauseAndUploadsTheHistory(t *testing.T) {
	t.Parallel()
	r := newFleetRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	home, other := r.nodesOf(id)
	r.tick(id, false)
	home.with(func() { home.idleFor, home.reportedIdleFor = 5*time.Minute, 5*time.Minute })
	r.report()
	r.awaitSession(id, func(s *store.Session) bool { return s.GetState() == state.Paused })

	drained, err := r.Drainer.Drain(t.Context(), &coppicev1.DrainNodeRequest{Node: home.id})
	require.NoError(t, err)
	assert.EqualValues(t, 1, drained.GetMoved())
	assert.EqualValues(t, 1, drained.GetStoredSnapshots())
	r.requireSettled(id, state.Paused, 2)
	assert.Equal(t, other.id, r.read(id).GetNode())
	assert.Equal(t, state.ByIdleness, state.Of(r.read(id)).Pause)
}

func TestAForkGetsAStoredSnapshotOfItsOwnWhenItsParentIsDeleted(t *testing.T) {
	r := newFleetRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	home, other := r.nodesOf(id)
	r.write(id, "work")
	home.with(func() { home.full = true })
	forked, err := r.Sessions.Fork(t.Context(), org, "", &coppicev1.ForkSessionRequest{Session: id})
	require.NoError(t, err)
	child := forked.GetSessions()[0].GetId()
	assert.Equal(t, other.id, r.read(child).GetNode())
	assert.Equal(t, "work", r.diskOf(child))

	require.NoError(t, r.Sessions.Delete(t.Context(), org, &coppicev1.DeleteSessionRequest{Session: id}))
	require.NoError(t, r.Garbage.Collect(t.Context(), org))
	require.Eventually(t, func() bool {
		return r.Snapshots.UploadDue(t.Context(), org) == nil && r.read(child).GetStoredSnapshotId() != ""
	}, time.Minute, 10*time.Millisecond)
}
