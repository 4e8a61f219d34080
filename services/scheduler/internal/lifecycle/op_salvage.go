package lifecycle

import (
	"context"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Salvage fails a session whose sandbox has ended, and plans to keep its disk as a snapshot. The
// session stays stranded until that succeeds, so the disk is not destroyed.
func (p *Plan) Salvage(ctx context.Context, session *store.Session, ended *nodev1.Sandbox) error {
	head, err := p.runner.Store.Head(ctx, session)
	if err != nil {
		return err
	}
	ticks := snapshots.NewTicks(session, ended.GetUnreportedTicks())
	head = snapshots.AddTicks(p.Txn, session, head, ticks)
	MeasureTicks(ticks)
	op := &recordv1.Operation{Reason: ended.GetReason(), EndUnseen: ended.GetEndTime() == nil && session.Record.GetStopTime() == nil}
	state.StopClock(session, ended.GetEndTime())
	// A session that has been paused since its last snapshot has nothing newer on its disk.
	if !ended.GetSaved() || !state.HasNotRunSince(session, head) {
		op.Take = p.newSnapshot(session, Take{Cause: coppicev1.SnapshotCause_SNAPSHOT_CAUSE_CRASH})
	}
	if err := state.Transition(session, state.SandboxEnded, state.Status{State: state.Failed, Failure: state.CrashedUnsaved, Reason: ended.GetReason()}); err != nil {
		return err
	}
	return p.begin(session, state.Salvage, op)
}

type salvageOp struct{ *run }

func (o salvageOp) steps(ctx context.Context) error { return o.inOrder(ctx, o.takeStep()) }

func (o salvageOp) commit(ctx context.Context) error {
	txn := o.newTxn()
	if err := o.applyResult(ctx, txn, nil); err != nil {
		return err
	}
	err := state.RecordCrash(o.session, state.Salvage, state.Crash{
		Cause: state.Crashed, Reason: o.op.GetReason(), EndUnseen: o.op.GetEndUnseen(),
		Advice: "restore the session to boot from its disk as it was then",
	})
	if err != nil {
		return err
	}
	o.addEvent(txn, coppicev1.EventType_EVENT_TYPE_FAILED, "")
	return o.writeAndDestroyOld(ctx, txn)
}

// abort adds no event, because the salvage is retried after every report.
func (o salvageOp) abort(ctx context.Context) error {
	txn, next := o.revertRecord(), o.before
	next.Reason = o.op.GetReason() + "; " + o.op.GetFailure()
	if err := state.Transition(o.session, state.AttemptFailed, next); err != nil {
		return err
	}
	return o.write(ctx, txn)
}
