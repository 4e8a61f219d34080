package lifecycle

import (
	"context"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Resize plans a new sandbox of another size. With restart it boots from the disk, and otherwise
// the session must have a sandbox, whose memory is kept.
func (p *Plan) Resize(ctx context.Context, session *store.Session, size *coppicev1.Size, restart bool) (err error) {
	op := &recordv1.Operation{}
	var from *recordv1.Snapshot
	if state.HasSandbox(session.GetState()) {
		op.Take = p.newSnapshot(session, Take{Full: !restart, Cause: coppicev1.SnapshotCause_SNAPSHOT_CAUSE_RESIZE})
		from = &recordv1.Snapshot{Snapshot: op.GetTake(), Node: session.GetNode(), UndoSnapshotId: session.Record.GetUndoSnapshotId()}
	} else {
		if from, err = p.runner.Snapshots.Latest(ctx, session); err != nil {
			return err
		}
		if op.Loss, err = p.runner.lossIfFailed(ctx, session, from, true); err != nil {
			return err
		}
	}
	if op.Start, err = p.Place(session, size, from, restart); err != nil {
		return err
	}
	p.Receipt.ProcessesRestarted = restart
	return p.begin(session, state.Resize, op)
}

type resizeOp struct{ *run }

func (o resizeOp) steps(ctx context.Context) error {
	return o.inOrder(ctx, o.pauseStep(), o.takeStep(), o.startStep(startOptions{continues: true}))
}

func (o resizeOp) commit(ctx context.Context) error {
	txn := o.newTxn()
	if err := o.applyRestart(ctx, txn, coppicev1.EventType_EVENT_TYPE_RESTORED); err != nil {
		return err
	}
	return o.writeAndDestroyOld(ctx, txn)
}

func (o resizeOp) abort(ctx context.Context) error { return o.revert(ctx) }
