// Package sessions carries out the API's calls on sessions. It validates a request, decides which
// operation it needs, and has package lifecycle run that.
package sessions

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/config"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/background"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/policies"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Manager serves the calls on all sessions.
type Manager struct {
	Store     *store.Store
	Fleet     *fleet.Fleet
	Jobs      *background.Jobs
	Runner    *lifecycle.Runner
	Snapshots *snapshots.Manager
	Policies  *policies.Manager
	Defaults  config.Scheduler
	// CheckKeyRevoked returns an error if the organisation has revoked its encryption key.
	CheckKeyRevoked func(org string) error

	shutdowns shutdowns
}

// change runs what decide plans for one session, and returns the session as it is afterwards.
func (m *Manager) change(ctx context.Context, org string, req sessionRequest, decide func(*lifecycle.Plan, *store.Session) error) (*coppicev1.Session, *recordv1.Receipt, error) {
	session, receipt, err := m.Runner.Change(ctx, idempotency.KeyOf(org, req), req.GetSession(), decide)
	if err != nil {
		return nil, nil, err
	}
	return session.Session, receipt, nil
}

type sessionRequest interface {
	idempotency.Request
	GetSession() string
}

// Pause freezes a session.
func (m *Manager) Pause(ctx context.Context, org string, req *coppicev1.PauseSessionRequest) (*coppicev1.Session, error) {
	session, _, err := m.change(ctx, org, req, func(p *lifecycle.Plan, session *store.Session) error {
		switch current := state.Of(session); {
		case current.State != state.Paused:
			return p.Pause(session, lifecycle.Requested)
		case current.Pause != state.ByCaller:
			return attributeToCaller(p, session, coppicev1.EventType_EVENT_TYPE_PAUSED)
		}
		return nil
	})
	return session, err
}

// Resume thaws a session.
func (m *Manager) Resume(ctx context.Context, org string, req *coppicev1.ResumeSessionRequest) (*coppicev1.Session, error) {
	session, _, err := m.change(ctx, org, req, func(p *lifecycle.Plan, session *store.Session) error {
		if session.GetState() == state.Running {
			return nil
		}
		return p.Resume(session)
	})
	return session, err
}

// Suspend stores a session and destroys its sandbox.
func (m *Manager) Suspend(ctx context.Context, org string, req *coppicev1.SuspendSessionRequest) (*coppicev1.Session, error) {
	if req.GetForShutdown() {
		defer m.shutdowns.begin(org)()
	}
	session, _, err := m.change(ctx, org, req, func(p *lifecycle.Plan, session *store.Session) error {
		current := state.Of(session)
		if current.State == state.Suspended {
			if current.WakesForStreams() && !req.GetForShutdown() {
				return attributeToCaller(p, session, coppicev1.EventType_EVENT_TYPE_SUSPENDED)
			}
			return nil
		}
		why, options := lifecycle.Requested, lifecycle.SuspendOptions{DiskOnly: req.GetDiskOnly(), DiskFallback: req.GetDiskFallback()}
		// A session that a caller has paused stays asleep after the restart.
		if req.GetForShutdown() && current.Pause != state.ByCaller {
			why.Cause, options.WakeAfterRestart = state.ByShutdown, current.State == state.Running && m.hasPendingWork(ctx, session)
		}
		return p.Suspend(session, why, options)
	})
	return session, err
}

// attributeToCaller turns an automatic pause or suspend into a caller's. An open stream then no longer
// wakes the session, and a paused one comes back paused after a crash.
func attributeToCaller(p *lifecycle.Plan, session *store.Session, event coppicev1.EventType) error {
	if err := state.Transition(session, state.CallerConfirmed, state.Status{State: session.GetState(), Pause: state.ByCaller}); err != nil {
		return err
	}
	p.Txn.PutSession(session)
	state.AddEvent(p.Txn, session, &coppicev1.Event{Type: event})
	return nil
}

// Restore runs a suspended or failed session again.
func (m *Manager) Restore(ctx context.Context, org string, req *coppicev1.RestoreSessionRequest) (*coppicev1.Session, error) {
	session, _, err := m.change(ctx, org, req, func(p *lifecycle.Plan, session *store.Session) error {
		switch {
		case req.GetDiskOnly() && state.HasSandbox(session.GetState()):
			return status.Errorf(codes.FailedPrecondition, "session %s has a sandbox, so there is nothing to boot: suspend it first", session.GetId())
		case session.GetState() == state.Running:
			return nil
		}
		return p.Restore(ctx, session, lifecycle.RestoreOptions{DiskOnly: req.GetDiskOnly()})
	})
	return session, err
}

// Rollback takes a session back to one of its snapshots.
func (m *Manager) Rollback(ctx context.Context, org string, req *coppicev1.RollbackSessionRequest) (*coppicev1.RollbackSessionResponse, error) {
	session, receipt, err := m.change(ctx, org, req, func(p *lifecycle.Plan, session *store.Session) error {
		target, err := m.Store.Snapshot(ctx, session, req.GetSnapshot())
		if err != nil {
			return err
		}
		return p.Rollback(session, target, req.GetDiskOnly())
	})
	if err != nil {
		return nil, err
	}
	return &coppicev1.RollbackSessionResponse{Session: session, UndoSnapshotId: receipt.GetSnapshotId(), ProcessesRestarted: receipt.GetProcessesRestarted()}, nil
}

// Delete removes a session, without waiting for any operation on it.
func (m *Manager) Delete(ctx context.Context, org string, req *coppicev1.DeleteSessionRequest) error {
	_, err := m.Runner.Perform(ctx, idempotency.KeyOf(org, req), func(p *lifecycle.Plan) error {
		session, err := m.Store.Session(ctx, org, req.GetSession())
		if err == nil {
			p.Delete(session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_DELETED})
		}
		return err
	})
	return err
}
