package lifecycle

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// sleepRetry is how long after a failed try a session is left awake.
const sleepRetry = time.Minute

// suspendUnasked suspends a session whose time for that has come.
func (m *Manager) suspendUnasked(session *store.Session) {
	op := &recordv1.Operation{Kind: opSuspend, Reason: "its deadline has come"}
	if !passed(session.GetSuspendTime()) {
		op.IfIdleFor = session.GetIdlePolicy().GetSuspendAfter()
		op.Reason = idleReason(op.GetIfIdleFor())
	}
	m.putToSleep(session, op)
}

func (m *Manager) putToSleep(session *store.Session, op *recordv1.Operation) {
	p := m.newPlan(session.GetOrganisation())
	if op.GetKind() == opSuspend {
		op.Take, op.DiskFallback = p.planTake(session, true, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_SUSPEND), true
	}
	p.begin(session, op)
	m.inBackground(p)
}

func idleReason(after *durationpb.Duration) string {
	return fmt.Sprintf("it was idle for %s, and wakes when it is used", after.AsDuration())
}

func passed(planned *timestamppb.Timestamp) bool {
	return !store.TimeOrNever(planned).After(time.Now())
}

// enter puts a session in a state, and keeps the account of its sleep.
func enter(session *store.Session, next state, reason string, idleFor time.Duration) {
	r := session.Record
	session.State, session.StateReason, session.SuspendedForShutdown, r.SleepRetryTime, r.WakeTime = next, reason, false, nil, nil
	if next == running {
		setClock(session, sessionClock(session, timestamppb.Now()))
	} else {
		stopClock(session, nil)
	}
	if next == paused {
		r.ActiveTime = timestamppb.New(time.Now().Add(-idleFor))
		return
	}
	r.ActiveTime, r.Dozing = nil, r.GetDozing() && next == suspended
	r.PausedByCaller = r.GetPausedByCaller() && next == failed
}

// Runs reports whether Awake would return a session as it is.
func (m *Manager) Runs(session *store.Session) bool {
	return session.GetState() == running && m.barred(session.GetOrganisation()) == nil
}

// Awake returns a session once it runs. If it sleeps, it is woken, or else waited
// for until somebody else wakes it. One that only dozes is always woken.
func (m *Manager) Awake(ctx context.Context, org, idOrName string, wake bool) (*store.Session, error) {
	for {
		session, err := m.await(ctx, org, idOrName, func(s *store.Session) bool {
			settled := idle(s) && (s.Record.GetRecovery() == nil || s.Record.GetRecovery().GetAttempts() >= maxAttempts)
			return m.barred(org) != nil || s.GetState() == running || (settled && (wake || s.Record.GetDozing() || s.GetState() == failed || held(s)))
		})
		switch err = cmp.Or(err, m.barred(org)); {
		case err != nil || session.GetState() == running:
			return session, err
		case session.GetState() == failed:
			return nil, forbidden("use", session)
		case !wake && held(session):
			// Nobody asked for this pause, so nobody would end it.
			return nil, status.Errorf(codes.ResourceExhausted, "session %s was paused with its processes: %s", session.GetId(), session.GetStateReason())
		}
		idOrName = session.GetId()
		_, _, err = m.change(ctx, request{org: org}, idOrName, func(p *plan, session *store.Session) error {
			if err := m.shutdowns.checkWake(session); err != nil {
				return err
			}
			if kind, sleeps := map[state]recordv1.OperationKind{paused: opResume, suspended: opRestore}[session.GetState()]; sleeps {
				return m.planMove(ctx, p, session, kind, false)
			}
			return nil
		})
		if err != nil {
			return nil, err
		}
	}
}

// held reports whether the session's node has paused it on its own account.
func held(session *store.Session) bool {
	return session.GetState() == paused && session.GetStateReason() != "" && !session.Record.GetDozing() && !session.Record.GetPausedByCaller()
}
