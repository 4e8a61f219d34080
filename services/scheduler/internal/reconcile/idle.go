package reconcile

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/sessions"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// seemsIdle reports whether a running session is due for sleepIfIdle.
func seemsIdle(session *store.Session, reported *nodev1.Sandbox) bool {
	return !time.Now().Before(session.Record.GetSleepRetryTime().AsTime()) && dueSleep(session.GetIdlePolicy(), reported) != state.Running
}

// sleepIfIdle pauses or suspends a running session that has been idle for long enough. A report
// cannot show that for certain, so the node first checks the guest. It also refuses the pause if a
// command arrives after that check.
func (r *Reconciler) sleepIfIdle(session *store.Session) {
	r.Jobs.Start("check whether session "+session.GetId()+" is idle", sessions.CheckTimeout, func(ctx context.Context) error {
		checked, err := r.Sessions.CheckActivity(ctx, session, true)
		switch idle := session.GetIdlePolicy(); dueSleep(idle, checked) {
		case state.Suspended:
			return r.suspend(session, forIdleness(idle.GetSuspendAfter()))
		case state.Paused:
			p := r.Runner.NewPlan(session.GetOrganisation())
			if err = p.Pause(session, forIdleness(idle.GetPauseAfter())); err == nil {
				p.Start()
			}
		}
		return err
	})
}

// dueSleep returns the state that a sandbox's idle time calls for: Suspended, Paused or Running.
// Pending work delays a default idle time, but not one that the caller has chosen.
func dueSleep(idle *coppicev1.IdlePolicy, sandbox *nodev1.Sandbox) state.State {
	due := func(after *durationpb.Duration, chosen bool) bool {
		idleFor := sandbox.GetPendingWork().GetIdleFor()
		if chosen {
			idleFor = sandbox.GetActivity().GetIdleFor()
		}
		return after.AsDuration() > 0 && idleFor.AsDuration() >= after.AsDuration()
	}
	switch {
	case due(idle.GetSuspendAfter(), idle.GetSuspendChosen()):
		return state.Suspended
	case due(idle.GetPauseAfter(), idle.GetPauseChosen()):
		return state.Paused
	default:
		return state.Running
	}
}

func forIdleness(after *durationpb.Duration) lifecycle.Sleep {
	return lifecycle.Sleep{Cause: state.ByIdleness, IfIdleFor: after, Reason: fmt.Sprintf("it was idle for %s, and wakes when it is used", after.AsDuration())}
}
