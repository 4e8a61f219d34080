package lifecycle

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/fieldmaskpb"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

var errInjected = status.Error(codes.DataLoss, "injected")

// operations is every operation on a running session, with the node calls that it makes.
var operations = map[string]struct {
	calls []string
	to    state
	do    func(ctx context.Context, m *Manager, id string) error
}{
	"pause": {[]string{"PauseSandbox"}, paused, func(ctx context.Context, m *Manager, id string) error {
		_, err := m.Pause(ctx, org, &coppicev1.PauseSessionRequest{RequestId: id, Session: id})
		return err
	}},
	"snapshot": {[]string{"TakeSnapshot"}, running, func(ctx context.Context, m *Manager, id string) error {
		_, err := m.Snapshot(ctx, org, &coppicev1.CreateSnapshotRequest{RequestId: id, Session: id})
		return err
	}},
	"suspend": {[]string{"PauseSandbox", "TakeSnapshot", "StoreSnapshot"}, suspended, func(ctx context.Context, m *Manager, id string) error {
		_, err := m.Suspend(ctx, org, &coppicev1.SuspendSessionRequest{RequestId: id, Session: id})
		return err
	}},
	"rollback": {[]string{"PauseSandbox", "TakeSnapshot", "StartSandbox"}, running, func(ctx context.Context, m *Manager, id string) error {
		point := &coppicev1.RollbackSessionRequest_Snapshot{Snapshot: "first"}
		_, err := m.Rollback(ctx, org, &coppicev1.RollbackSessionRequest{RequestId: id, Session: id, Point: point})
		return err
	}},
	"resize": {[]string{"PauseSandbox", "TakeSnapshot", "StartSandbox"}, running, func(ctx context.Context, m *Manager, id string) error {
		mask := &fieldmaskpb.FieldMask{Paths: []string{"size.disk_bytes"}}
		_, err := m.Update(ctx, org, &coppicev1.UpdateSessionRequest{RequestId: id, Session: id, UpdateMask: mask, Size: &coppicev1.Size{DiskBytes: 1 << 36}})
		return err
	}},
}

// atEveryStep runs check for each node call of each operation, on a new session.
func atEveryStep(t *testing.T, check func(r *rig, id, call string, to state, do func() error)) {
	for name, op := range operations {
		for _, call := range op.calls {
			t.Run(name+"/"+call, func(t *testing.T) {
				r := newRig(t)
				id := r.create(&coppicev1.CreateSessionRequest{})
				_, err := r.Snapshot(t.Context(), org, &coppicev1.CreateSnapshotRequest{Session: id, Name: "first"})
				require.NoError(t, err)
				check(r, id, call, op.to, func() error { return op.do(t.Context(), r.Manager, id) })
			})
		}
	}
}

func (r *rig) requireSettled(id string, want state, snapshots int) {
	session := r.read(id)
	require.Equal(r.t, want, session.GetState())
	require.True(r.t, idle(session))
	wantSandboxes := map[state]map[uint64]nodev1.SandboxState{
		running:   {session.GetGeneration(): nodev1.SandboxState_SANDBOX_STATE_RUNNING},
		paused:    {session.GetGeneration(): nodev1.SandboxState_SANDBOX_STATE_PAUSED},
		suspended: {},
	}[want]
	require.Eventually(r.t, func() bool { return len(r.sandboxesOf(id)) == len(wantSandboxes) }, time.Minute, time.Millisecond)
	require.Equal(r.t, wantSandboxes, r.sandboxesOf(id))
	kept, _, err := r.store.ListSnapshots(r.t.Context(), session, "", 10)
	require.NoError(r.t, err)
	require.Len(r.t, kept, snapshots)
}

func snapshotsAfter(to state) int {
	if to == paused {
		return 1
	}
	return 2
}

func TestFailedStepLeavesTheSessionAsItWasAndCanBeRepeated(t *testing.T) {
	atEveryStep(t, func(r *rig, id, call string, to state, do func() error) {
		r.node.onCall(call, 1, func() error { return errInjected })
		require.Equal(r.t, codes.DataLoss, status.Code(do()))
		r.requireSettled(id, running, 1)
		require.EqualValues(r.t, 1, r.read(id).GetEpoch())

		require.NoError(r.t, do())
		require.NoError(r.t, do())
		r.requireSettled(id, to, snapshotsAfter(to))
	})
}

func TestWhatANodeHasLostIsNotTakenForAMissingSession(t *testing.T) {
	lost := func() error { return status.Error(codes.NotFound, "not on this node") }
	atEveryStep(t, func(r *rig, _, call string, _ state, do func() error) {
		r.node.onCall(call, 1, func() error {
			r.node.after = func(string) error { return lost() } // It stays lost.
			return lost()
		})
		require.Equal(r.t, codes.Aborted, status.Code(do()))
	})
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	r.node.onCall("StoreSnapshot", 1, lost)
	_, err := r.Snapshot(t.Context(), org, &coppicev1.CreateSnapshotRequest{Session: id, WaitStored: true})
	require.Equal(t, codes.Aborted, status.Code(err))
}

// slowLedger does something while a dossier is being written.
type slowLedger struct {
	noLedger
	meanwhile func()
}

func (l slowLedger) PutEntry(context.Context, *snapshotterv1.PutEntryRequest, ...grpc.CallOption) (*snapshotterv1.PutEntryResponse, error) {
	l.meanwhile()
	return &snapshotterv1.PutEntryResponse{}, nil
}

func TestASuspendThatTookEffectSucceedsThoughADeleteFollows(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	var deleted error
	r.peers.Ledger = slowLedger{meanwhile: func() { deleted = r.Delete(t.Context(), org, &coppicev1.DeleteSessionRequest{Session: id}) }}
	session, err := r.Suspend(t.Context(), org, &coppicev1.SuspendSessionRequest{Session: id})
	require.NoError(t, deleted)
	require.NoError(t, err)
	require.Equal(t, suspended, session.GetState())
	_, err = r.store.Session(t.Context(), org, id)
	require.Equal(t, codes.NotFound, status.Code(err))
}

func TestAnotherSchedulerFinishesTheOperationOfOneThatDied(t *testing.T) {
	atEveryStep(t, func(r *rig, id, call string, to state, do func() error) {
		r.node.onCall(call, 1, func() error { r.stop(); return nil })
		require.Equal(r.t, codes.Unavailable, status.Code(do()))
		require.False(r.t, idle(r.read(id)))

		r.start(r.store)
		require.NoError(r.t, r.takeOver(r.t.Context(), org))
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
	require.Error(t, operations["suspend"].do(t.Context(), r.Manager, id))

	r.start(r.store)
	require.NoError(t, r.takeOver(t.Context(), org))
	_, err := r.await(t.Context(), org, id, idle)
	require.NoError(t, err)
	r.requireSettled(id, running, 0)
}

func TestForkWithOneFailedChildKeepsNothing(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	request := &coppicev1.ForkSessionRequest{RequestId: "fork", Session: id, Count: 5}
	r.node.onCall("StartSandbox", 3, func() error { return errInjected })
	_, err := r.Fork(t.Context(), org, request)
	require.Equal(t, codes.DataLoss, status.Code(err))

	all, _, err := r.store.ListSessions(t.Context(), org, nil, 10)
	require.NoError(t, err)
	require.Len(t, all, 1)
	r.report()
	require.Eventually(t, func() bool { return len(r.node.snapshot()) == 1 }, time.Minute, time.Millisecond)
	r.requireSettled(id, running, 0)

	forked, err := r.Fork(t.Context(), org, request)
	require.NoError(t, err)
	require.Len(t, forked.GetSessions(), 5)
}

func TestLabelFilterFollowsAnUpdate(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{Labels: map[string]string{"team": "a", "kept": "}{"}})
	_, err := r.Update(t.Context(), org, &coppicev1.UpdateSessionRequest{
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
		require.Equal(t, codes.NotFound, status.Code(r.Delete(t.Context(), "other", &coppicev1.DeleteSessionRequest{Session: ref})))
	}
	r.requireSettled(id, running, 0)
}

func TestRestoreDoesNotReplaceASandboxThatMayComeBack(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	require.NoError(t, operations["snapshot"].do(t.Context(), r.Manager, id))
	_, err := r.Pause(t.Context(), org, &coppicev1.PauseSessionRequest{Session: id})
	require.NoError(t, err)
	require.NoError(t, r.strand(t.Context(), org, "n"))
	require.Equal(t, failed, r.read(id).GetState())

	_, err = r.Restore(t.Context(), org, &coppicev1.RestoreSessionRequest{Session: id})
	require.Equal(t, codes.Unavailable, status.Code(err))
	r.report()
	r.requireSettled(id, paused, 1)
}
