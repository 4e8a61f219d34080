package reconcile

import (
	"context"
	"errors"
	"time"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const deadlineReason = "its deadline has come"

// ProcessDeadlines starts an organisation's deletes, recoveries, wakes and suspends whose time has come.
func (r *Reconciler) ProcessDeadlines(ctx context.Context, org string) error {
	due, err := r.Store.DueSessions(ctx, org, time.Now())
	for _, session := range due {
		err = errors.Join(err, r.processDeadline(ctx, session))
	}
	return err
}

func (r *Reconciler) processDeadline(ctx context.Context, session *store.Session) error {
	switch {
	case store.Passed(session.GetDeleteTime()):
		p := r.Runner.NewPlan(session.GetOrganisation())
		p.Delete(session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_DELETED, Message: deadlineReason})
		p.Start()
	case !session.Idle():
	case store.Passed(state.Of(session).Recovery.GetAttemptTime()) && r.CheckKeyRevoked(session.GetOrganisation()) == nil:
		return r.attemptRecovery(ctx, session)
	case store.TimeOrNever(session.Record.GetWakeTime()).Before(r.StartTime):
		r.Sessions.WakeAfterRestart(ctx, session)
	case !session.SuspendDue().Before(time.Now()):
	case store.Passed(session.GetSuspendTime()):
		return r.suspend(session, lifecycle.Sleep{Cause: state.ByDeadline, Reason: deadlineReason})
	default:
		return r.suspend(session, forIdleness(session.GetIdlePolicy().GetSuspendAfter()))
	}
	return nil
}

func (r *Reconciler) suspend(session *store.Session, why lifecycle.Sleep) error {
	p := r.Runner.NewPlan(session.GetOrganisation())
	if err := p.Suspend(session, why, lifecycle.SuspendOptions{DiskFallback: true}); err != nil {
		return err
	}
	p.Start()
	return nil
}
