package lifecycle

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"google.golang.org/grpc"

	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const (
	reconcileEvery = time.Second
	// leaseLength is how long a dead scheduler's operations wait for another.
	leaseLength = 3 * time.Second
)

// Reconcile mends what no caller is waiting for, until ctx ends. Every scheduler
// does: their writes are compare-and-set, so only one of them wins each.
func (m *Manager) Reconcile(ctx context.Context) {
	var loops sync.WaitGroup
	for name, pass := range map[string]func(context.Context) error{
		"renew the lease":    func(ctx context.Context) error { return m.store.RenewLease(ctx, m.id, leaseLength) },
		"take steps over":    m.eachOrganisation(m.takeOver),
		"remove snapshots":   m.eachOrganisation(m.collectGarbage),
		"check on the nodes": m.checkNodes,
		"keep deadlines":     m.eachOrganisation(m.ringAlarms),
		"tidy history":       m.eachOrganisation(m.tidyDue),
		"make room":          m.eachOrganisation(m.squeezer()),
	} {
		loops.Go(func() {
			for ctx.Err() == nil {
				if err := pass(ctx); err != nil && ctx.Err() == nil {
					slog.Warn("could not "+name, "error", err)
				}
				_ = rpc.Sleep(ctx, reconcileEvery)
			}
		})
	}
	loops.Wait()
}

func (m *Manager) eachOrganisation(pass func(ctx context.Context, org string) error) func(context.Context) error {
	return func(ctx context.Context) error {
		orgs, err := m.store.Organisations(ctx)
		for _, org := range orgs {
			err = errors.Join(err, pass(ctx, org))
		}
		return err
	}
}

// takeOver carries on with the operations that nobody is running.
func (m *Manager) takeOver(ctx context.Context, org string) error {
	pending, err := m.store.Pending(ctx, org)
	if err != nil {
		return err
	}
	sessions, err := m.store.Sessions(ctx, org, pending)
	for _, session := range sessions {
		op := session.Record.GetOperation()
		_, attended := m.runs.Load(op.GetRunId())
		if op != nil && op.GetOwner() != m.id {
			if attended, err = m.store.HasLease(ctx, op.GetOwner()); err != nil {
				return err
			}
		}
		if op != nil && !attended {
			m.inBackground(&plan{txn: m.store.Begin(org), begun: []*store.Session{session}, then: func() {
				slog.Info("took a step over", "session", session.GetId(), "step", machine[op.GetKind()].verb)
			}})
		}
	}
	return err
}

// inBackground carries a plan out. A run logs its own failure, and after a
// conflict the next pass decides anew.
func (m *Manager) inBackground(p *plan) {
	go func() { _ = m.carryOut(p) }()
}

// collectGarbage has nodes remove the snapshots that no record names any more.
func (m *Manager) collectGarbage(ctx context.Context, org string) error {
	for {
		removed, err := m.store.CollectGarbage(ctx, org, func(garbage *recordv1.Garbage) bool {
			return m.fleet.Once(garbage.GetNode(), func(conn *grpc.ClientConn) error {
				_, err := nodev1.NewSandboxServiceClient(conn).DeleteSnapshots(ctx, &nodev1.DeleteSnapshotsRequest{Snapshot: garbage.GetSnapshot()})
				return err
			}) == nil
		})
		if removed == 0 || err != nil {
			return err
		}
	}
}

// checkNodes fails the sessions of nodes that have been silent for too long.
func (m *Manager) checkNodes(ctx context.Context) error {
	lost, err := m.fleet.Refresh(ctx)
	for _, node := range lost {
		err = errors.Join(err, m.eachOrganisation(func(ctx context.Context, org string) error { return m.strand(ctx, org, node) })(ctx))
	}
	return err
}

func (m *Manager) strand(ctx context.Context, org, node string) error {
	placed, err := m.store.PlacedOn(ctx, org, node)
	if err != nil {
		return err
	}
	sessions, err := m.store.Sessions(ctx, org, placed)
	for _, session := range sessions {
		if idle(session) && hasSandbox(session.GetState()) && session.GetNode() == node {
			session.Record.Stranded = true
			err = errors.Join(err, m.fail(ctx, session, "node "+node+" stopped reporting, and the session goes on if it returns"))
		}
	}
	return err
}
