package sessions

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// A session that exists only for one call has a lease: a build's sessions, and a new session until
// it has passed its ready check. The call renews the lease, and the session is deleted if it stops.

const (
	leaseRenewalInterval = 2 * time.Second
	// leasePasses is how many background passes a lease lasts. Counting passes instead of time means
	// that an outage of the scheduler or Redis does not end any lease.
	leasePasses = 10
)

// KeepAlive renews a session's lease until ctx ends.
func (m *Manager) KeepAlive(ctx context.Context, session *store.Session) {
	org, id := session.GetOrganisation(), session.GetId()
	go func() {
		for ctx.Err() == nil {
			if err := m.Store.RenewSessionLease(ctx, org, id); err != nil && ctx.Err() == nil {
				slog.Warn("could not renew a session's lease", "session", id, "error", err)
			}
			_ = rpc.Sleep(ctx, leaseRenewalInterval)
		}
	}()
}

// newLease returns the lease of a new session, or nil if it needs none.
func newLease(session *store.Session, start *recordv1.Start, ephemeral bool, receiptID string) *recordv1.Lease {
	template := session.Record.GetTemplate()
	// A session that starts from memory was already ready when that memory was saved.
	awaitingReady := start.GetDiskOnly() && len(template.GetStartArgs())+len(template.GetReadyArgs()) > 0
	if !awaitingReady && !ephemeral {
		return nil
	}
	return &recordv1.Lease{Ephemeral: ephemeral, AwaitingReady: awaitingReady, ReceiptId: receiptID}
}

// MarkReady completes the create of a session that has passed its ready check.
func (m *Manager) MarkReady(ctx context.Context, session *store.Session) (*store.Session, error) {
	return m.Store.UpdateSession(ctx, session.GetOrganisation(), session.GetId(), func(_ *store.Txn, session *store.Session) error {
		if session.Record.Lease.GetEphemeral() {
			session.Record.Lease.AwaitingReady = false
		} else {
			session.Record.Lease = nil
		}
		return nil
	})
}

// MarkUsed keeps a session that is not ready yet from expiring, because it now holds somebody's work.
func (m *Manager) MarkUsed(ctx context.Context, session *store.Session) error {
	if lease := session.Record.GetLease(); !lease.GetAwaitingReady() || lease.GetEphemeral() || lease.GetUsed() {
		return nil
	}
	_, err := m.Store.UpdateSession(ctx, session.GetOrganisation(), session.GetId(), func(_ *store.Txn, session *store.Session) error {
		if lease := session.Record.GetLease(); lease != nil {
			lease.Used = true
		}
		return nil
	})
	return err
}

// UndoCreate deletes a session that has failed its ready check, unless a repeat of the request has
// found it ready meanwhile.
func (m *Manager) UndoCreate(session *store.Session, cause error) {
	ctx, org := m.Jobs.Context(), session.GetOrganisation()
	_, err := m.Runner.Perform(ctx, idempotency.NoKey(org), func(p *lifecycle.Plan) error {
		session, err := m.Store.Session(ctx, org, session.GetId())
		if err == nil && session.Record.GetLease().GetAwaitingReady() {
			deleteLeased(p, session, status.Convert(cause).Message())
		}
		return err
	})
	if err != nil && status.Code(err) != codes.NotFound {
		slog.Warn("could not undo a create yet", "session", session.GetId(), "error", err)
	}
}

func deleteLeased(p *lifecycle.Plan, session *store.Session, reason string) {
	if lease := session.Record.GetLease(); lease.GetAwaitingReady() {
		idempotency.Withdraw(p.Txn, lease.GetReceiptId())
	}
	p.Delete(session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_DELETED, Message: reason})
}

// leaseAge is how many passes have found a lease with the same renewal.
type leaseAge struct {
	renewal float64
	passes  int
}

// LeaseExpirer returns a background pass that deletes the sessions whose leases have expired.
func (m *Manager) LeaseExpirer() func(ctx context.Context, org string) error {
	var agesByOrg sync.Map // Passes for different organisations run concurrently.
	return func(ctx context.Context, org string) error {
		ages := map[string]leaseAge{}
		last, _ := agesByOrg.Swap(org, ages)
		before, _ := last.(map[string]leaseAge)
		renewals, err := m.Store.SessionLeases(ctx, org)
		if err != nil || len(renewals) == 0 {
			agesByOrg.Delete(org)
			return err
		}
		leased, err := m.Store.Sessions(ctx, org, slices.Collect(maps.Keys(renewals)))
		for id, session := range leased {
			age := leaseAge{renewal: renewals[id]}
			// Nobody can renew the lease of a session before its create has returned.
			if before[id].renewal == age.renewal && session.GetState() != state.Creating {
				age.passes = before[id].passes + 1
			}
			ages[id] = age
			if lease := session.Record.GetLease(); lease != nil && !lease.GetUsed() && age.passes >= leasePasses {
				reason := "it was ephemeral, and nobody kept it alive"
				if lease.GetAwaitingReady() {
					reason = "its create was abandoned before the ready check had passed"
				}
				p := m.Runner.NewPlan(org)
				deleteLeased(p, session, reason)
				p.Start()
			}
		}
		return err
	}
}
