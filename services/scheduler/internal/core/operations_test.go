package core

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/fieldmaskpb"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

var errInjected = status.Error(codes.DataLoss, "injected")

// operations is every operation on a running session, with the node calls that it makes.
var operations = map[string]struct {
	calls []string
	to    state.State
	do    func(ctx context.Context, m *Core, id string) error
}{
	"pause": {[]string{"PauseSandbox"}, state.Paused, func(ctx context.Context, m *Core, id string) error {
		_, err := m.Sessions.Pause(ctx, org, &coppicev1.PauseSessionRequest{RequestId: id, Session: id})
		return err
	}},
	"snapshot": {[]string{"TakeSnapshot"}, state.Running, func(ctx context.Context, m *Core, id string) error {
		_, err := m.Sessions.Snapshot(ctx, org, &coppicev1.CreateSnapshotRequest{RequestId: id, Session: id})
		return err
	}},
	"suspend": {[]string{"PauseSandbox", "TakeSnapshot", "StoreSnapshot"}, state.Suspended, func(ctx context.Context, m *Core, id string) error {
		_, err := m.Sessions.Suspend(ctx, org, &coppicev1.SuspendSessionRequest{RequestId: id, Session: id})
		return err
	}},
	"rollback": {[]string{"PauseSandbox", "TakeSnapshot", "StartSandbox"}, state.Running, func(ctx context.Context, m *Core, id string) error {
		point := &coppicev1.RollbackSessionRequest_Snapshot{Snapshot: "first"}
		_, err := m.Sessions.Rollback(ctx, org, &coppicev1.RollbackSessionRequest{RequestId: id, Session: id, Point: point})
		return err
	}},
	"resize": {[]string{"PauseSandbox", "TakeSnapshot", "StartSandbox"}, state.Running, func(ctx context.Context, m *Core, id string) error {
		mask := &fieldmaskpb.FieldMask{Paths: []string{"size.disk_bytes"}}
		_, err := m.Sessions.Update(ctx, org, &coppicev1.UpdateSessionRequest{RequestId: id, Session: id, UpdateMask: mask, Size: &coppicev1.Size{DiskBytes: 1 << 36}})
		return err
	}},
}

// atEveryStep runs check for each node call of each operation, on a new session.
func atEveryStep(t *testing.T, check func(r *rig, id, call string, to state.State, do func() error)) {
	for name, op := range operations {
		for _, call := range op.calls {
			t.Run(name+"/"+call, func(t *testing.T) {
				r := newRig(t)
				id := r.create(&coppicev1.CreateSessionRequest{})
				_, err := r.Sessions.Snapshot(t.Context(), org, &coppicev1.CreateSnapshotRequest{Session: id, Name: "first"})
				require.NoError(t, err)
				check(r, id, call, op.to, func() error { return op.do(t.Context(), r.Core, id) })
			})
		}
	}
}

func (r *rig) requireSettled(id string, want state.State, snapshots int) {
	session := r.read(id)
	require.Equal(r.t, want, session.GetState())
	require.True(r.t, session.Idle())
	wantSandboxes := map[state.State]map[uint64]nodev1.SandboxState{
		state.Running:   {session.GetGeneration(): nodev1.SandboxState_SANDBOX_STATE_RUNNING},
		state.Paused:    {session.GetGeneration(): nodev1.SandboxState_SANDBOX_STATE_PAUSED},
		state.Suspended: {},
	}[want]
	require.Eventually(r.t, func() bool { return len(r.sandboxesOf(id)) == len(wantSandboxes) }, time.Minute, time.Millisecond)
	require.Equal(r.t, wantSandboxes, r.sandboxesOf(id))
	kept, _, err := r.store.ListSnapshots(r.t.Context(), session, "", 10)
	require.NoError(r.t, err)
	require.Len(r.t, kept, snapshots)
}

func snapshotsAfter(to state.State) int {
	if to == state.Paused {
		return 1
	}
	return 2
}

func TestFailedStepLeavesTheSessionAsItWasAndCanBeRepeated(t *testing.T) {
	atEveryStep(t, func(r *rig, id, call string, to state.State, do func() error) {
		r.node.onCall(call, 1, func() error { return errInjected })
		require.Equal(r.t, codes.DataLoss, status.Code(do()))
		r.requireSettled(id, state.Running, 1)
		require.EqualValues(r.t, 1, r.read(id).GetEpoch())

		require.NoError(r.t, do())
		require.NoError(r.t, do())
		r.requireSettled(id, to, snapshotsAfter(to))
	})
}

func TestANodesNotFoundIsNotReportedAsAMissingSession(t *testing.T) {
	lost := func() error { return status.Error(codes.NotFound, "not on this node") }
	atEveryStep(t, func(r *rig, _, call string, _ state.State, do func() error) {
		r.node.onCall(call, 1, func() error {
			r.node.after = func(string) error { return lost() } // It stays lost.
			return lost()
		})
		require.Equal(r.t, codes.Aborted, status.Code(do()))
	})
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	r.node.onCall("StoreSnapshot", 1, lost)
	_, err := r.Sessions.Snapshot(t.Context(), org, &coppicev1.CreateSnapshotRequest{Session: id, WaitStored: true})
	require.Equal(t, codes.Aborted, status.Code(err))
}

func TestASuspendThatTookEffectSucceedsThoughADeleteFollows(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	var deleted error
	r.bucket.onPutEntry = func() { deleted = r.Sessions.Delete(t.Context(), org, &coppicev1.DeleteSessionRequest{Session: id}) }
	session, err := r.Sessions.Suspend(t.Context(), org, &coppicev1.SuspendSessionRequest{Session: id})
	require.NoError(t, deleted)
	require.NoError(t, err)
	require.Equal(t, state.Suspended, session.GetState())
	_, err = r.store.Session(t.Context(), org, id)
	require.Equal(t, codes.NotFound, status.Code(err))
}

func TestAnotherSchedulerFinishesTheOperationOfOneThatDied(t *testing.T) {
	atEveryStep(t, func(r *rig, id, call string, to state.State, do func() error) {
		r.node.onCall(call, 1, func() error { r.stop(); return nil })
		require.Equal(r.t, codes.Unavailable, status.Code(do()))
		require.False(r.t, r.read(id).Idle())

		r.start(r.store)
		require.NoError(r.t, r.Runner.TakeOver(r.t.Context(), org))
		require.NoError(r.t, do())
		r.requireSettled(id, to, snapshotsAfter(to))
	})
}

func TestSuspendThatWasBeingUndoneIsNotFinishedWithItsStaleSnapshot(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	r.node.after = func(method string) error {
		if method == "ResumeSandbox" {
			r.stop()
			r.node.after = nil
		}
		return map[string]error{"StoreSnapshot": errInjected}[method]
	}
	require.Error(t, operations["suspend"].do(t.Context(), r.Core, id))

	r.start(r.store)
	require.NoError(t, r.Runner.TakeOver(t.Context(), org))
	_, err := r.store.AwaitSession(t.Context(), org, id, (*store.Session).Idle)
	require.NoError(t, err)
	r.requireSettled(id, state.Running, 0)
}

func TestForkWithOneFailedChildKeepsNothing(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	request := &coppicev1.ForkSessionRequest{RequestId: "fork", Session: id, Count: 5}
	r.node.onCall("StartSandbox", 3, func() error { return errInjected })
	_, err := r.Sessions.Fork(t.Context(), org, "", request)
	require.Equal(t, codes.DataLoss, status.Code(err))

	all, _, err := r.store.ListSessions(t.Context(), org, nil, 10)
	require.NoError(t, err)
	require.Len(t, all, 1)
	r.report()
	require.Eventually(t, func() bool { return len(r.node.states()) == 1 }, time.Minute, time.Millisecond)
	r.requireSettled(id, state.Running, 0)

	forked, err := r.Sessions.Fork(t.Context(), org, "", request)
	require.NoError(t, err)
	require.Len(t, forked.GetSessions(), 5)
}

func TestLabelFilterFollowsAnUpdate(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{Labels: map[string]string{"team": "a", "kept": "}{"}})
	_, err := r.Sessions.Update(t.Context(), org, &coppicev1.UpdateSessionRequest{
		Session: id, UpdateMask: &fieldmaskpb.FieldMask{Paths: []string{"labels"}}, Labels: map[string]string{"team": "b", "kept": "}{"},
	})
	require.NoError(t, err)
	for label, want := range map[[2]string]int{{"team", "a"}: 0, {"team", "b"}: 1, {"kept", "}{"}: 1} {
		found, _, err := r.store.ListSessions(t.Context(), org, &coppicev1.ListSessionsRequest{Labels: map[string]string{label[0]: label[1]}}, 10)
		require.NoError(t, err)
		require.Len(t, found, want, label)
	}
}

func TestAnotherOrganisationSeesNothing(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{Name: "box"})
	for _, ref := range []string{id, "box"} {
		require.Equal(t, codes.NotFound, status.Code(r.Sessions.Delete(t.Context(), "other", &coppicev1.DeleteSessionRequest{Session: ref})))
	}
	r.requireSettled(id, state.Running, 0)
}

func TestRestoreDoesNotReplaceASandboxThatMayComeBack(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	require.NoError(t, operations["snapshot"].do(t.Context(), r.Core, id))
	_, err := r.Sessions.Pause(t.Context(), org, &coppicev1.PauseSessionRequest{Session: id})
	require.NoError(t, err)
	require.NoError(t, r.Reconciler.FailSessionsOn(t.Context(), org, "n"))
	require.Equal(t, state.Failed, r.read(id).GetState())

	_, err = r.Sessions.Restore(t.Context(), org, &coppicev1.RestoreSessionRequest{Session: id})
	require.Equal(t, codes.Unavailable, status.Code(err))
	r.report()
	r.requireSettled(id, state.Paused, 1)
}

// The node may have downloaded a snapshot for the start.
func TestAFailedCreateQueuesGarbageForItsNode(t *testing.T) {
	r := newRig(t)
	var created string
	r.node.onCall("StartSandbox", 1, func() error {
		for key := range r.node.sandboxes {
			created = key.session
		}
		return errInjected
	})
	_, err := r.Sessions.Create(t.Context(), org, "", &coppicev1.CreateSessionRequest{})
	require.ErrorContains(t, err, "injected")

	var cleared []string
	require.NoError(t, r.store.CollectGarbage(t.Context(), org, "n", func(ref *nodev1.SnapshotRef) error {
		cleared = append(cleared, ref.GetSessionId())
		return nil
	}))
	require.Equal(t, []string{created}, cleared)
}
