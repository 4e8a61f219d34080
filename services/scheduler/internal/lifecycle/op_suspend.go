package lifecycle

import (
	"context"

	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// SuspendOptions says what a suspend saves, and what follows it.
type SuspendOptions struct {
	// DiskOnly leaves the memory out.
	DiskOnly bool
	// DiskFallback leaves the memory out if it cannot be saved. Otherwise the suspend then fails.
	DiskFallback bool
	// WakeAfterRestart has the next scheduler that starts restore the session.
	WakeAfterRestart bool
}

// Suspend plans to store a session and destroy its sandbox.
func (p *Plan) Suspend(session *store.Session, why Sleep, options SuspendOptions) error {
	op := why.operation()
	op.Take = p.newSnapshot(session, Take{Full: !options.DiskOnly, Cause: coppicev1.SnapshotCause_SNAPSHOT_CAUSE_SUSPEND})
	op.DiskFallback, op.WakeAfterRestart = options.DiskFallback, options.WakeAfterRestart
	return p.begin(session, state.Suspend, op)
}

type suspendOp struct{ *run }

func (o suspendOp) steps(ctx context.Context) error { return o.saveToStorage(ctx, "suspended") }

func (o suspendOp) commit(ctx context.Context) error {
	cause := state.CauseOf(o.op)
	switch {
	case cause == state.ByIdleness && o.before.State == state.Paused:
		// The suspend inherits the pause's cause, so that a stream does not wake a session that a caller paused.
		cause = o.before.Pause
	case cause == state.ByShutdown && store.Passed(o.session.GetSuspendTime()):
		cause = state.ByDeadline
	}
	txn := o.newTxn()
	if err := o.applyResult(ctx, txn, &state.Status{State: state.Suspended, Pause: cause, Reason: o.op.GetReason()}); err != nil {
		return err
	}
	if cause == state.ByShutdown && o.op.GetWakeAfterRestart() && o.op.GetLoss() == nil {
		o.session.Record.WakeTime = timestamppb.Now()
	}
	o.addEvent(txn, coppicev1.EventType_EVENT_TYPE_SUSPENDED, "")
	return o.writeAndDestroyOld(ctx, txn)
}

func (o suspendOp) abort(ctx context.Context) error { return o.revertSleep(ctx) }
