package lifecycle

import (
	"context"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// retrySleepAfter is how long a session is left as it is after an automatic pause or suspend has failed.
const retrySleepAfter = time.Minute

// Sleep says why a session is paused or suspended.
type Sleep struct {
	Cause recordv1.PauseCause
	// Reason is shown to callers. It is empty if a caller has asked.
	Reason string
	// IfIdleFor has the node refuse if the sandbox has not been idle for that long.
	IfIdleFor *durationpb.Duration
}

// Requested is the Sleep that a caller asks for.
var Requested = Sleep{Cause: state.ByCaller}

func (s Sleep) operation() *recordv1.Operation {
	return &recordv1.Operation{PauseCause: s.Cause, Reason: s.Reason, IfIdleFor: s.IfIdleFor}
}

// Pause plans to freeze a running session.
func (p *Plan) Pause(session *store.Session, why Sleep) error {
	return p.begin(session, state.Pause, why.operation())
}

type pauseOp struct{ *run }

func (o pauseOp) steps(ctx context.Context) error { return o.inOrder(ctx, o.pauseStep()) }

func (o pauseOp) commit(ctx context.Context) error {
	txn := o.newTxn()
	if err := o.applyResult(ctx, txn, &state.Status{State: state.Paused, Pause: state.CauseOf(o.op), Reason: o.op.GetReason()}); err != nil {
		return err
	}
	// The idle time before the pause counts towards the suspend.
	o.session.Record.ActiveTime = timestamppb.New(time.Now().Add(-o.op.GetIfIdleFor().AsDuration()))
	o.addEvent(txn, coppicev1.EventType_EVENT_TYPE_PAUSED, "")
	return o.write(ctx, txn)
}

func (o pauseOp) abort(ctx context.Context) error { return o.revertSleep(ctx) }

// revertSleep aborts a pause or a suspend. An automatic one is not retried at once.
func (r *run) revertSleep(ctx context.Context) error {
	if cause := state.CauseOf(r.op); cause != state.ByCaller && cause != state.ByShutdown {
		r.session.Record.SleepRetryTime = timestamppb.New(time.Now().Add(retrySleepAfter))
	}
	return r.revert(ctx)
}
