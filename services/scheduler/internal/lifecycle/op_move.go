package lifecycle

import (
	"context"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Move plans to continue a running or paused session on another node.
func (p *Plan) Move(session *store.Session) error {
	take := p.newSnapshot(session, Take{Full: true, Cause: coppicev1.SnapshotCause_SNAPSHOT_CAUSE_MOVE})
	from := &recordv1.Snapshot{Snapshot: take, Node: session.GetNode(), Info: p.runner.Fleet.ExpectedSnapshotInfo(session.Session), UndoSnapshotId: session.Record.GetUndoSnapshotId()}
	start, err := p.Place(session, session.GetSize(), from, false, session.GetNode())
	if err != nil {
		return err
	}
	start.Paused = session.GetState() == state.Paused
	return p.begin(session, state.Move, &recordv1.Operation{Take: take, Start: start, DiskFallback: true})
}

type moveOp struct{ *run }

func (o moveOp) steps(ctx context.Context) error {
	if err := o.saveToStorage(ctx, "moved to another node"); err != nil {
		return err
	}
	o.op.Start.DiskOnly = !retention.Full(o.taken)
	return o.inOrder(ctx, o.startStep(startOptions{continues: true}))
}

// commit keeps the status, so a paused session stays paused for the same cause.
func (o moveOp) commit(ctx context.Context) error {
	txn := o.newTxn()
	if err := o.applyResult(ctx, txn, nil); err != nil {
		return err
	}
	o.addEvent(txn, coppicev1.EventType_EVENT_TYPE_MOVED, "from node "+o.old.node+" to node "+o.session.GetNode())
	return o.writeAndDestroyOld(ctx, txn)
}

func (o moveOp) abort(ctx context.Context) error { return o.revert(ctx) }
