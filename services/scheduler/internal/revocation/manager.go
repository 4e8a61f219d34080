package revocation

import (
	"cmp"
	"context"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/scheduler/internal/background"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const (
	// parallelSaves is for each node. It leaves one of a snapshotter's uploads to other organisations.
	parallelSaves = 2
	retryAfter    = 2 * time.Second
)

// Manager does what the state of each organisation's key calls for.
type Manager struct {
	*Keys
	Store     *store.Store
	Fleet     *fleet.Fleet
	Runner    *lifecycle.Runner
	Snapshots *snapshots.Manager
	Storage   snapshotterv1.SnapshotterServiceClient
}

// Reconcile starts the jobs that an organisation's key needs in its current state.
func (m *Manager) Reconcile(ctx context.Context, org string) error {
	key, err := m.Read(ctx, org)
	if err != nil {
		return err
	}
	start := func(name string, job func(context.Context, string) error) {
		m.Jobs.Start(name+" of "+org, background.LongJob, func(ctx context.Context) error {
			err := job(ctx, org)
			if err != nil {
				_ = rpc.Sleep(ctx, retryAfter)
			}
			return err
		})
	}
	switch {
	case key.GetForgotten():
		start("purge the nodes", m.purgeNodes)
	case isRevoked(key):
		start("pause the sessions", m.pauseAll)
		start("store the work", m.saveAll)
	default:
		start("bring back the sessions", m.restoreAll)
		if key.GetEncryption().GetRewrapping() {
			start("rewrap the keys", m.Rewrap)
		}
	}
	return nil
}

// Rewrap finishes the change of an organisation's own key, if one is under way.
func (m *Manager) Rewrap(ctx context.Context, org string) error {
	key, err := m.Read(ctx, org)
	if err != nil || !key.GetEncryption().GetRewrapping() {
		return err
	}
	if _, err := m.Storage.RewrapKeys(ctx, &snapshotterv1.RewrapKeysRequest{Organisation: org}); err != nil {
		return err
	}
	_, err = m.Service.FinishRewrap(ctx, &credentialsv1.FinishRewrapRequest{Organisation: org, ChangeTime: key.GetEncryption().GetChangeTime()})
	return err
}

// activeSessions lists an organisation's sessions that have a sandbox, or are starting one.
func (m *Manager) activeSessions(ctx context.Context, org string) (map[string]*store.Session, error) {
	// An operation moves its session from one of these lists to the other and back, so one is read twice.
	list, failure := m.Store.Pending(ctx, org)
	for _, node := range m.Fleet.List() {
		placed, err := m.Store.ExpectedOn(ctx, org, node.GetId())
		list, failure = append(list, placed...), cmp.Or(failure, err)
	}
	after, err := m.Store.Pending(ctx, org)
	if err := cmp.Or(failure, err); err != nil {
		return nil, err
	}
	return m.Store.Sessions(ctx, org, append(list, after...))
}

// restoreAll returns the sessions that a revocation has stopped to the states that they had.
func (m *Manager) restoreAll(ctx context.Context, org string) error {
	stopped, err := m.Store.Halted(ctx, org)
	var group errgroup.Group
	group.SetLimit(parallelSaves)
	for id, was := range stopped {
		group.Go(func() error {
			_, _, err := m.Runner.Change(ctx, idempotency.NoKey(org), id, func(p *lifecycle.Plan, session *store.Session) error {
				switch current := state.Of(session); {
				case current.State == state.Paused && current.Pause == state.ByRevokedKey && was == state.Running:
					return p.Resume(session)
				case current.State == state.Suspended:
					return p.Restore(ctx, session, lifecycle.RestoreOptions{Paused: was == state.Paused})
				}
				return nil
			})
			// Only these are retried. After any other failure, such as a full node, the session wakes when it is used.
			if code := status.Code(err); code == codes.Unavailable || code == codes.Aborted || ctx.Err() != nil || m.CheckRevoked(org) != nil {
				return err
			}
			txn := m.Store.Begin(org)
			txn.UnmarkHalted(id)
			return txn.Commit(ctx)
		})
	}
	return cmp.Or(err, group.Wait())
}
