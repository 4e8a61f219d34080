package core

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/ids"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

var tickSequence atomic.Uint64

// addTick puts a tick in the node's outbox, and returns its id. The caller holds n.mu.
func (n *fakeNode) addTick(ref *nodev1.SandboxRef, full bool, failure string) string {
	key, tick := keyOf(ref), &nodev1.Tick{Sequence: tickSequence.Add(1), Full: full, Failure: failure}
	id := ids.Tick(key.session, key.generation, tick.GetSequence())
	if failure == "" {
		tick.Info = n.capture(id, full)
		if n.sandboxes[key] == nodev1.SandboxState_SANDBOX_STATE_PAUSED {
			tick.Info.OfPausedSandbox, n.savedByTick[key] = true, id
		}
	}
	n.ticks[key] = append(n.ticks[key], tick)
	return id
}

// tickBatch returns the node's outbox.
func (n *fakeNode) tickBatch() *nodev1.ReportTicksRequest {
	batch := &nodev1.ReportTicksRequest{Node: n.id}
	n.with(func() {
		for key, ticks := range n.ticks {
			batch.Sandboxes = append(batch.Sandboxes, &nodev1.SandboxTicks{Ref: n.describe(key).GetRef(), Ticks: slices.Clone(ticks)})
		}
	})
	return batch
}

func (r *rig) nodeOf(id string) *fakeNode {
	return r.nodes[slices.IndexFunc(r.nodes, func(n *fakeNode) bool { return n.id == r.read(id).GetNode() })]
}

// unreportedTick has the session's node take a tick, and returns its id.
func (r *rig) unreportedTick(id string, full bool) (snapshotID string) {
	node, ref := r.nodeOf(id), r.read(id).Sandbox()
	node.with(func() { snapshotID = node.addTick(ref, full, "") })
	return snapshotID
}

// reportTicks sends the node's outbox, and removes from it what is acknowledged.
func (r *rig) reportTicks(node *fakeNode) *nodev1.ReportTicksResponse {
	response := r.Reconciler.ReportTicks(r.t.Context(), node.tickBatch())
	acknowledged := slices.Concat(response.GetRecordedIds(), response.GetRejectedIds())
	node.with(func() {
		for key, ticks := range node.ticks {
			node.ticks[key] = slices.DeleteFunc(slices.Clone(ticks), func(tick *nodev1.Tick) bool {
				return slices.Contains(acknowledged, ids.Tick(key.session, key.generation, tick.GetSequence()))
			})
		}
	})
	return response
}

// tick takes and reports a tick, and returns its id.
func (r *rig) tick(id string, full bool) string {
	snapshotID := r.unreportedTick(id, full)
	require.Contains(r.t, r.reportTicks(r.nodeOf(id)).GetRecordedIds(), snapshotID)
	return snapshotID
}

// ancestry returns the ids from a snapshot back to the first.
func (r *rig) ancestry(id, snapshotID string) (line []string) {
	for snapshotID != "" {
		snapshot, err := r.store.Snapshot(r.t.Context(), r.read(id), snapshotID)
		require.NoError(r.t, err)
		line, snapshotID = append(line, snapshotID), snapshot.GetSnapshot().GetParentSnapshotId()
	}
	return line
}

func (r *rig) workSince(id, snapshotID string) time.Duration {
	snapshot, err := r.store.Snapshot(r.t.Context(), r.read(id), snapshotID)
	require.NoError(r.t, err)
	return state.WorkSince(r.read(id), snapshot)
}

func (r *rig) requestSnapshot(id string) string {
	snapshot, err := r.Sessions.Snapshot(r.t.Context(), org, &coppicev1.CreateSnapshotRequest{Session: id})
	require.NoError(r.t, err)
	return snapshot.GetId()
}

func (r *rig) pause(id string) {
	_, err := r.Sessions.Pause(r.t.Context(), org, &coppicev1.PauseSessionRequest{Session: id})
	require.NoError(r.t, err)
}

// countWrites returns how many transactions do commits. Each leaves a key behind.
func (r *rig) countWrites(do func()) int {
	options, err := redis.ParseURL(r.redis.URL)
	require.NoError(r.t, err)
	client := redis.NewClient(options)
	defer client.Close()
	count := func() int {
		keys, err := client.Keys(r.t.Context(), "*:txn:*").Result()
		require.NoError(r.t, err)
		return len(keys)
	}
	before := count()
	do()
	return count() - before
}

// crashAndRecover ends a session's sandbox, and returns the session once it has another.
func (r *rig) crashAndRecover(id string) *store.Session {
	crashed := r.read(id).Sandbox()
	r.crash(id)
	return r.awaitSession(id, func(s *store.Session) bool { return s.GetGeneration() > crashed.GetGeneration() })
}

func TestBatchOfTicksIsOneWrite(t *testing.T) {
	r := newRig(t)
	ticks := map[string][]string{}
	for range 10 {
		id := r.create(&coppicev1.CreateSessionRequest{})
		full := r.unreportedTick(id, true)
		ticks[id] = []string{r.unreportedTick(id, false), full}
	}
	assert.Equal(t, 1, r.countWrites(func() { assert.Len(t, r.reportTicks(r.node).GetRecordedIds(), 20) }))
	for id, line := range ticks {
		session := r.read(id)
		assert.Equal(t, line, r.ancestry(id, session.GetHeadSnapshotId()))
		assert.Equal(t, line[1], session.Record.GetCheckpoint().GetSnapshot().GetSnapshotId())
		assert.NotNil(t, session.Record.GetUploadTime())
		assert.NotNil(t, session.Record.GetPruneTime())
		assert.Equal(t, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_SCHEDULE, r.history(id)[0].GetSnapshot().GetCause())
		assert.Equal(t, []coppicev1.EventType{coppicev1.EventType_EVENT_TYPE_CREATED}, r.events(id))
	}
}

func TestRepeatedBatchChangesNothing(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	kept, deleted := r.unreportedTick(id, false), r.unreportedTick(id, true)
	batch := r.node.tickBatch()
	r.reportTicks(r.node)
	require.NoError(t, r.Sessions.DeleteSnapshot(t.Context(), org, &coppicev1.DeleteSnapshotRequest{Session: id, Snapshot: deleted}))
	head := r.requestSnapshot(id)

	assert.Zero(t, r.countWrites(func() {
		assert.Equal(t, []string{kept, deleted}, r.Reconciler.ReportTicks(t.Context(), batch).GetRecordedIds())
	}))
	assert.Equal(t, []string{head, kept}, r.ancestry(id, r.read(id).GetHeadSnapshotId()))
}

func TestTicksKeepTheirPlaceAroundAnOperation(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	ref, before := r.read(id).Sandbox(), r.unreportedTick(id, false)
	var after string
	r.node.onCall("TakeSnapshot", 1, func() error {
		after = r.node.addTick(ref, false, "")
		response := r.Reconciler.ReportTicks(t.Context(), &nodev1.ReportTicksRequest{
			Node: r.node.id, Sandboxes: []*nodev1.SandboxTicks{{Ref: ref, Ticks: r.node.ticks[keyOf(ref)]}},
		})
		assert.Empty(t, slices.Concat(response.GetRecordedIds(), response.GetRejectedIds()), "a batch waits for the operation")
		return nil
	})
	requested := r.requestSnapshot(id)
	assert.Equal(t, []string{before, after}, r.reportTicks(r.node).GetRecordedIds())
	assert.Equal(t, []string{after, requested, before}, r.ancestry(id, r.read(id).GetHeadSnapshotId()))
}

func TestFailedOperationLeavesTicksToTheNextBatch(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	tick := r.unreportedTick(id, false)
	r.node.onCall("StoreSnapshot", 1, func() error { return errInjected })
	_, err := r.Sessions.Suspend(t.Context(), org, &coppicev1.SuspendSessionRequest{Session: id})
	require.Error(t, err)
	assert.Equal(t, []string{tick}, r.reportTicks(r.node).GetRecordedIds())
	assert.Equal(t, []string{tick}, r.ancestry(id, r.read(id).GetHeadSnapshotId()))
}

func TestTicksOfASandboxThatTheSessionHasLeft(t *testing.T) {
	for name, leave := range map[string]func(r *rig, id, first string){
		"suspend": func(r *rig, id, _ string) { r.suspend(id) },
		"rollback": func(r *rig, id, first string) {
			r.rollback(id, first)
			// The new sandbox's tick is recorded before the old one's are reported.
			r.unreportedTick(id, false)
			r.requestSnapshot(id)
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			id := r.create(&coppicev1.CreateSessionRequest{})
			ref, first := r.read(id).Sandbox(), r.tick(id, false)
			before := r.unreportedTick(id, false)
			var after string
			r.node.onCall("TakeSnapshot", 1, func() error { after = r.node.addTick(ref, true, ""); return nil })
			leave(r, id, first)

			history := r.history(id)
			response := r.reportTicks(r.node)
			assert.Contains(t, response.GetRecordedIds(), before)
			assert.Equal(t, []string{after}, response.GetRejectedIds())
			assert.Len(t, r.history(id), len(history))
			last := history[len(history)-3].GetSnapshot().GetId()
			assert.Equal(t, []string{last, before, first}, r.ancestry(id, last))
		})
	}
}

func TestTicksOfADeletedSessionOrAnotherNodeAreRejected(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	tick := r.unreportedTick(id, false)
	batch := r.node.tickBatch()
	batch.Node = "stranger"
	assert.Equal(t, []string{tick}, r.Reconciler.ReportTicks(t.Context(), batch).GetRejectedIds())
	assert.Empty(t, r.history(id))

	require.NoError(t, r.Sessions.Delete(t.Context(), org, &coppicev1.DeleteSessionRequest{Session: id}))
	assert.Zero(t, r.countWrites(func() { assert.Equal(t, []string{tick}, r.reportTicks(r.node).GetRejectedIds()) }))
}

func TestSessionThatChangesDoesNotHoldUpTheBatch(t *testing.T) {
	r := newRig(t)
	busy, quiet := r.create(&coppicev1.CreateSessionRequest{}), r.create(&coppicev1.CreateSessionRequest{})
	busyTick, quietTick := r.unreportedTick(busy, false), r.unreportedTick(quiet, false)
	// This is called between each attempt's read and its write.
	r.Reconciler.CheckKeyRevoked = func(string) error { r.edit(busy, func(*store.Session) {}); return nil }
	assert.Equal(t, []string{quietTick}, r.reportTicks(r.node).GetRecordedIds())
	r.Reconciler.CheckKeyRevoked = func(string) error { return nil }
	assert.Equal(t, []string{busyTick}, r.reportTicks(r.node).GetRecordedIds())
}

func TestBatchesWaitWhileTheKeyIsRevoked(t *testing.T) {
	r := newRig(t)
	r.unreportedTick(r.create(&coppicev1.CreateSessionRequest{}), false)
	r.Reconciler.CheckKeyRevoked = func(string) error { return context.Canceled }
	response := r.reportTicks(r.node)
	assert.Empty(t, slices.Concat(response.GetRecordedIds(), response.GetRejectedIds()))
}

func TestLateTickHasTheRunningClockOfWhenItWasTaken(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	whileRunning := r.unreportedTick(id, false)
	r.pause(id)
	r.reportTicks(r.node)
	assert.Positive(t, r.workSince(id, whileRunning))

	whilePaused, stopped := r.unreportedTick(id, true), state.Clock(r.read(id), nil)
	_, err := r.Sessions.Resume(t.Context(), org, &coppicev1.ResumeSessionRequest{Session: id})
	require.NoError(t, err)
	assert.Equal(t, whilePaused, r.history(id)[0].GetSnapshot().GetId())
	assert.WithinDuration(t, stopped, state.SnapshotClock(r.history(id)[0]), 0)
}

func TestCrashRecoversFromAnUnreportedTick(t *testing.T) {
	for _, paused := range []bool{false, true} {
		r := newRig(t)
		id := r.create(&coppicev1.CreateSessionRequest{})
		r.node.with(func() { r.node.disk = "work" })
		if paused {
			r.pause(id)
		}
		tick := r.unreportedTick(id, true)
		session := r.crashAndRecover(id)
		assert.Equal(t, tick, session.GetHeadSnapshotId())
		assert.Equal(t, paused, session.GetUnreportedLoss() == nil, "only a running session has lost work since")
		assert.False(t, session.GetUnreportedLoss().GetFilesLost())
		assert.Equal(t, []string{tick}, r.reportTicks(r.node).GetRecordedIds())
	}
}

func TestTicksOfASilentNodeWaitForItsReturn(t *testing.T) {
	r := newFleetRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	home, tick := r.nodeOf(id), r.unreportedTick(id, false)
	r.silence(home)
	response := r.reportTicks(home)
	assert.Empty(t, slices.Concat(response.GetRecordedIds(), response.GetRejectedIds()))

	r.reportFrom(home)
	r.awaitSession(id, func(s *store.Session) bool { return s.GetState() == state.Running })
	assert.Equal(t, []string{tick}, r.reportTicks(home).GetRecordedIds())
}

func TestDiskThatOnlyARejectedTickHoldsIsSaved(t *testing.T) {
	r := newFleetRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	_, err := r.Sessions.Snapshot(t.Context(), org, &coppicev1.CreateSnapshotRequest{Session: id, WaitStored: true})
	require.NoError(t, err)
	home := r.nodeOf(id)
	home.with(func() { home.disk = "last work" })
	r.pause(id)
	tick := r.unreportedTick(id, true)
	r.silence(home)
	require.NoError(t, r.Reconciler.ProcessDeadlines(t.Context(), org))
	r.awaitSession(id, func(s *store.Session) bool { return s.GetNode() != home.id })

	assert.Equal(t, []string{tick}, r.reportTicks(home).GetRejectedIds())
	r.reportFrom(home)
	require.Eventually(t, func() bool { return len(home.states()) == 0 }, time.Minute, 10*time.Millisecond)
	assert.Equal(t, "last work", r.history(id)[0].GetInfo().GetDiskId())
}

func TestFailingTicksAddOneEventAndShowUntilOneSucceeds(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	ref := r.read(id).Sandbox()
	for range 3 {
		r.node.with(func() { r.node.addTick(ref, true, "injected") })
		r.reportTicks(r.node)
	}
	r.tick(id, false)
	assert.Equal(t, "full snapshots fail: could not snapshot the session: injected", r.read(id).GetSnapshotProblem())
	r.tick(id, true)
	assert.Empty(t, r.read(id).GetSnapshotProblem())
	assert.Equal(t, []coppicev1.EventType{coppicev1.EventType_EVENT_TYPE_CREATED, coppicev1.EventType_EVENT_TYPE_STEP_FAILED}, r.events(id))
	assert.True(t, retention.Full(r.history(id)[0]))
}

func TestNodeOfTheLastReleaseTicksThroughTheScheduler(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	request := &nodev1.TickRequest{Ref: r.read(id).Sandbox(), Full: true}
	r.node.onCall("TakeSnapshot", 1, func() error { return errInjected })
	_, err := r.Sessions.Tick(t.Context(), request)
	require.Error(t, err)
	assert.Contains(t, r.read(id).GetSnapshotProblem(), "full snapshots fail: could not snapshot the session: injected")

	assert.Equal(t, 2, r.countWrites(func() {
		taken, err := r.Sessions.Tick(t.Context(), request)
		require.NoError(t, err)
		require.True(t, taken)
	}))
	old := r.read(id).GetHeadSnapshotId()
	upgraded := r.tick(id, false)
	assert.Equal(t, []string{upgraded, old}, r.ancestry(id, upgraded))
}
