package sessions

import (
	"cmp"
	"context"
	"errors"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// IsRunning reports whether Wake would return the session as it is.
func (m *Manager) IsRunning(session *store.Session) bool {
	return session.GetState() == state.Running && m.CheckKeyRevoked(session.GetOrganisation()) == nil
}

// Wake returns a session once it is running, and resumes or restores it if need be. Without force,
// as for an open stream, it waits for somebody else to wake a session that a caller has put to sleep.
func (m *Manager) Wake(ctx context.Context, org, idOrName string, force bool) (*store.Session, error) {
	for {
		session, err := m.awaitSettled(ctx, org, idOrName, "use", func(s state.Status) bool { return force || s.WakesForStreams() || s.PausedByNode() })
		switch {
		case err != nil || session.GetState() == state.Running:
			return session, err
		case !force && state.Of(session).PausedByNode():
			// No caller made this pause, so waiting for one to end it would never return.
			return nil, status.Errorf(codes.ResourceExhausted, "session %s was paused with its processes: %s", session.GetId(), session.GetStateReason())
		}
		idOrName = session.GetId()
		_, _, err = m.Runner.Change(ctx, idempotency.NoKey(org), idOrName, func(p *lifecycle.Plan, session *store.Session) error {
			switch err := m.shutdowns.checkWake(session); {
			case err != nil:
				return err
			case session.GetState() == state.Paused:
				return p.Resume(session)
			case session.GetState() == state.Suspended:
				return p.Restore(ctx, session, lifecycle.RestoreOptions{})
			}
			return nil
		})
		if err != nil {
			return nil, err
		}
	}
}

// AwaitReadable returns a session once it is running or asleep, and never wakes it. With
// untilRunning it also waits for somebody else to wake it.
func (m *Manager) AwaitReadable(ctx context.Context, org, idOrName string, untilRunning bool) (*store.Session, error) {
	return m.awaitSettled(ctx, org, idOrName, "read", func(state.Status) bool { return !untilRunning })
}

// awaitSettled waits until a session is running, or is asleep in a way that accept allows. It waits
// through operations and recoveries, and returns an error if the session has failed for good.
func (m *Manager) awaitSettled(ctx context.Context, org, idOrName, verb string, accept func(state.Status) bool) (*store.Session, error) {
	session, err := m.Store.AwaitSession(ctx, org, idOrName, func(s *store.Session) bool {
		current := state.Of(s)
		return m.CheckKeyRevoked(org) != nil || s.GetState() == state.Running ||
			(s.Idle() && !current.Recovering() && (current.State == state.Failed || accept(current)))
	})
	if err = cmp.Or(err, m.CheckKeyRevoked(org)); err == nil && session.GetState() == state.Failed {
		err = state.Forbidden(verb, session)
	}
	return session, err
}

var errAlreadyReported = errors.New("another call has reported the loss")

// TakeLoss returns the session's unreported loss to exactly one caller, and nil to all others.
func (m *Manager) TakeLoss(ctx context.Context, session *store.Session, requestID string) (loss *coppicev1.Loss, _ error) {
	_, err := m.Store.UpdateSession(ctx, session.GetOrganisation(), session.GetId(), func(_ *store.Txn, session *store.Session) error {
		if loss = session.GetUnreportedLoss(); loss == nil {
			return errAlreadyReported
		}
		session.UnreportedLoss, session.Record.ReportedLoss = nil, &recordv1.ReportedLoss{Loss: loss, RequestId: requestID}
		return nil
	})
	if errors.Is(err, errAlreadyReported) {
		return nil, nil
	}
	return loss, err
}
