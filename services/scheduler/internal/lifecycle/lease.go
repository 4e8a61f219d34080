package lifecycle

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
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// A session that exists only for the sake of a call has a lease: a build's sessions, a
// template that is being made, and a new session until it has passed its ready check. The
// call renews the lease, and the reconciler deletes a session whose lease is not renewed.

const (
	renewSessionLeaseEvery = 2 * time.Second
	// sessionLeasePasses is how many of the reconciler's passes a lease lasts. Counting
	// passes instead of time means that an outage of the scheduler or Redis ends no lease.
	sessionLeasePasses = 10
)

// KeepAlive renews a session's lease until ctx ends.
func (m *Manager) KeepAlive(ctx context.Context, session *store.Session) {
	org, id := session.GetOrganisation(), session.GetId()
	go func() {
		for ctx.Err() == nil {
			if err := m.store.RenewSessionLease(ctx, org, id); err != nil && ctx.Err() == nil {
				slog.Warn("could not renew a session's lease", "session", id, "error", err)
			}
			_ = rpc.Sleep(ctx, renewSessionLeaseEvery)
		}
	}()
}

// newLease returns the lease of a new session, or nil if it needs none.
func newLease(session *store.Session, start *recordv1.Start, ephemeral bool, receiptID string) *recordv1.Lease {
	template := session.Record.GetTemplate()
	// One that starts from memory was ready when that was saved.
	awaitingReady := start.GetDiskOnly() && len(template.GetStartArgs())+len(template.GetReadyArgs()) > 0
	if !awaitingReady && !ephemeral {
		return nil
	}
	return &recordv1.Lease{Ephemeral: ephemeral, AwaitingReady: awaitingReady, ReceiptId: receiptID}
}

// MarkReady completes the create of a session that has passed its ready check.
func (m *Manager) MarkReady(ctx context.Context, session *store.Session) (*store.Session, error) {
	return m.edit(ctx, session.GetOrganisation(), session.GetId(), func(_ *store.Txn, session *store.Session) error {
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
	_, err := m.edit(ctx, session.GetOrganisation(), session.GetId(), func(_ *store.Txn, session *store.Session) error {
		if lease := session.Record.GetLease(); lease != nil {
			lease.Used = true
		}
		return nil
	})
	return err
}

// UndoCreate deletes a session that has failed its ready check, unless it has passed
// the check of a repeat of the request meanwhile.
func (m *Manager) UndoCreate(session *store.Session, cause error) {
	org := session.GetOrganisation()
	_, err := m.perform(m.life, request{org: org}, func(p *plan) error {
		session, err := m.store.Session(m.life, org, session.GetId())
		if err == nil && session.Record.GetLease().GetAwaitingReady() {
			m.eraseLeased(p, session, status.Convert(cause).Message())
		}
		return err
	})
	if err != nil && status.Code(err) != codes.NotFound {
		slog.Warn("could not undo a create yet", "session", session.GetId(), "error", err)
	}
}

func (m *Manager) eraseLeased(p *plan, session *store.Session, reason string) {
	// A repeat of a create that never succeeded then starts over.
	if lease := session.Record.GetLease(); lease.GetAwaitingReady() && lease.GetReceiptId() != "" {
		p.txn.DeleteReceipt(lease.GetReceiptId())
	}
	m.erase(p, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_DELETED, Message: reason})
}

// leaseAge is how many passes have found a lease with the same renewal.
type leaseAge struct {
	renewal float64
	passes  int
}

// sessionLeaseExpirer returns the reconciler's pass that deletes the sessions whose leases have expired.
func (m *Manager) sessionLeaseExpirer() func(ctx context.Context, org string) error {
	var agesByOrg sync.Map // Organisations are passed over concurrently.
	return func(ctx context.Context, org string) error {
		ages := map[string]leaseAge{}
		last, _ := agesByOrg.Swap(org, ages)
		before, _ := last.(map[string]leaseAge)
		renewals, err := m.store.SessionLeases(ctx, org)
		if err != nil || len(renewals) == 0 {
			return err
		}
		sessions, err := m.store.Sessions(ctx, org, slices.Collect(maps.Keys(renewals)))
		for id, session := range sessions {
			age := leaseAge{renewal: renewals[id]}
			// Nobody can renew the lease of a session before its create has returned.
			if before[id].renewal == age.renewal && session.GetState() != creating {
				age.passes = before[id].passes + 1
			}
			ages[id] = age
			if lease := session.Record.GetLease(); lease != nil && !lease.GetUsed() && age.passes >= sessionLeasePasses {
				reason := "it was ephemeral, and nobody kept it alive"
				if lease.GetAwaitingReady() {
					reason = "its create was abandoned before the ready check had passed"
				}
				p := m.newPlan(org)
				m.eraseLeased(p, session, reason)
				m.inBackground(p)
			}
		}
		return err
	}
}
