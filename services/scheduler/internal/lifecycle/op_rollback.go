package lifecycle

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// destroyDelay keeps the destruction of a replaced sandbox from slowing the new one's first command.
const destroyDelay = 100 * time.Millisecond

// Rollback plans to take a session back to one of its snapshots. The receipt names the snapshot
// of the state that is left behind.
func (p *Plan) Rollback(session *store.Session, target *recordv1.Snapshot, diskOnly bool) error {
	if err := state.Check(session, state.Rollback); err != nil {
		return err
	}
	start, err := p.Place(session, session.GetSize(), target, diskOnly)
	if err != nil {
		return err
	}
	op := &recordv1.Operation{Start: start}
	p.Receipt.SnapshotId, p.Receipt.ProcessesRestarted = session.GetHeadSnapshotId(), start.GetDiskOnly()
	if state.HasSandbox(session.GetState()) {
		op.Take = p.newSnapshot(session, Take{Full: true, Cause: coppicev1.SnapshotCause_SNAPSHOT_CAUSE_ROLLBACK})
	}
	return p.begin(session, state.Rollback, op)
}

type rollbackOp struct{ *run }

func (o rollbackOp) steps(ctx context.Context) error {
	return o.inOrder(ctx, o.pauseStep(), o.inParallel(step{"take", o.saveOldState}, o.startStep(startOptions{})))
}

// saveOldState settles for a disk snapshot if the memory cannot be saved, the node's disk is
// nearly full, or the sandbox has just crashed. None of those may prevent a rollback.
func (o rollbackOp) saveOldState(ctx context.Context) error {
	_, err := o.take(ctx, true, true)
	if code := status.Code(err); code == codes.FailedPrecondition || code == codes.ResourceExhausted {
		_, err = o.take(ctx, false, true)
	}
	return err
}

func (o rollbackOp) commit(ctx context.Context) error {
	// The caller has chosen a state, and this call's response reports any loss.
	o.session.UnreportedLoss = nil
	txn := o.newTxn()
	if err := o.applyRestart(ctx, txn, coppicev1.EventType_EVENT_TYPE_ROLLED_BACK); err != nil {
		return err
	}
	// If the node is lost, the session must come back from the target and not from a later snapshot.
	target, err := o.Store.Head(ctx, o.session)
	if err != nil {
		return err
	}
	if retention.Stored(target) {
		o.session.StoredSnapshotId = o.session.GetHeadSnapshotId()
	}
	snapshots.ScheduleUpload(o.session)
	if err := o.write(ctx, txn); err != nil {
		return err
	}
	if o.before.NeedsNode() {
		// The old sandbox is frozen, so the caller need not wait for this.
		time.AfterFunc(destroyDelay, func() { o.destroyOrLog(ctx, o.old) })
	}
	return nil
}

func (o rollbackOp) abort(ctx context.Context) error { return o.revert(ctx) }
