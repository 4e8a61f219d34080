package lifecycle

import (
	"cmp"
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/scheduler/internal/perorg"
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
	for name, pass := range map[string]func(context.Context, string) error{
		"take steps over":  m.takeOver,
		"remove snapshots": m.collectGarbage,
		"expire leases":    m.sessionLeaseExpirer(),
		"keep deadlines":   m.ringAlarms,
		"tidy history":     m.unlessBarred(m.tidyDue),
		"store new work":   m.unlessBarred(m.uploadDue),
		"file dossiers":    m.unlessBarred(m.fileAll),
		"make room":        m.unlessBarred(m.squeezer()),
	} {
		loops.Go(func() {
			perorg.Loop{Doing: name, Every: reconcileEvery, List: m.store.Organisations, Pass: pass}.Run(ctx)
		})
	}
	loops.Go(func() {
		perorg.Loop{Doing: "follow own keys", Every: reconcileEvery, List: m.store.OwnKeys().Organisations, Pass: m.followOwnKey}.Run(ctx)
	})
	for name, pass := range map[string]func(context.Context) error{"renew the lease": m.renewLease, "check on the nodes": m.checkNodes} {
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

// eachOrganisation may call pass concurrently.
func (m *Manager) eachOrganisation(pass func(ctx context.Context, org string) error) func(context.Context) error {
	return func(ctx context.Context) error {
		orgs, err := m.store.Organisations(ctx)
		return cmp.Or(err, perorg.Each(orgs, func(org string) error { return pass(ctx, org) }))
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
			if attended, err = m.store.HasSchedulerLease(ctx, op.GetOwner()); err != nil {
				return err
			}
		}
		if op != nil && !attended {
			m.inBackground(&plan{txn: m.store.Begin(org), begun: []*store.Session{session}, then: func(context.Context) {
				slog.Info("took a step over", "session", session.GetId(), "step", machine[op.GetKind()].verb)
			}})
		}
	}
	return err
}

// inBackground carries a plan out. A run logs its own failure, and after a
// conflict the next pass decides anew.
func (m *Manager) inBackground(p *plan) {
	go func() { _ = m.carryOut(m.life, p) }()
}

// chore starts background work, unless the same is still under way.
func (m *Manager) chore(name string, limit time.Duration, do func(context.Context) error) <-chan struct{} {
	done := make(chan struct{})
	if _, busy := m.chores.LoadOrStore(name, true); busy {
		close(done)
		return done
	}
	go func() {
		defer close(done)
		defer m.chores.Delete(name)
		ctx, cancel := context.WithTimeout(m.life, limit)
		defer cancel()
		if err := do(ctx); err != nil && m.life.Err() == nil {
			slog.Warn("could not "+name, "error", err)
		}
	}()
	return done
}

func (m *Manager) renewLease(ctx context.Context) error {
	err := m.store.RenewSchedulerLease(ctx, m.id, leaseLength)
	if err == nil {
		m.fleet.NoteDatabaseWrite()
	}
	return err
}

// collectGarbage has nodes and storage remove the snapshots that no record names any more.
func (m *Manager) collectGarbage(ctx context.Context, org string) error {
	holders, err := m.store.NodesWithGarbage(ctx, org, append(m.fleet.LiveNodes(), store.InStorage))
	for _, node := range holders {
		m.chore("remove snapshots of "+org+" from "+cmp.Or(node, "the storage"), stepsTimeout, func(ctx context.Context) error {
			return m.store.CollectGarbage(ctx, org, node, func(ref *nodev1.SnapshotRef) error { return m.removeSnapshots(ctx, node, ref) })
		})
	}
	return err
}

func (m *Manager) removeSnapshots(ctx context.Context, node string, ref *nodev1.SnapshotRef) error {
	if deleted := ref.GetSnapshotId() == ""; deleted && m.fleet.Remote() {
		if err := m.uploadOrphans(ctx, ref.GetOrganisation(), ref.GetSessionId()); err != nil {
			return err
		}
	}
	if node == store.InStorage {
		_, err := m.peers.Storage.Delete(ctx, &snapshotterv1.DeleteRequest{Ref: imageRef(ref)})
		return err
	}
	// The node removes them from storage too, which only the storage's owner may ask for.
	id, err := m.store.ControlPlane(ctx)
	if err != nil {
		return err
	}
	return m.fleet.Call(ctx, node, func(client nodev1.SandboxServiceClient) error {
		_, err := client.DeleteSnapshots(rpc.WithControlPlane(ctx, id), &nodev1.DeleteSnapshotsRequest{Snapshot: ref})
		return err
	})
}
