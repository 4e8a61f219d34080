package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/ownkey"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const (
	revokedReason = "the organisation's encryption key was revoked"

	// savesAtOnce, on each node, leaves one of a snapshotter's uploads to other organisations.
	savesAtOnce = 2
	// revocationNotice is how long other schedulers may go on starting sandboxes.
	revocationNotice   = 2 * reconcileEvery
	failedKeyChoreWait = 2 * time.Second
	sessionsPerRead    = 1000
)

// active lists an organisation's sessions that have a sandbox, or may be about to.
func (m *Manager) active(ctx context.Context, org string) (map[string]*store.Session, error) {
	// An operation takes its session from one of these lists to the other and back.
	list, failure := m.store.Pending(ctx, org)
	for _, node := range m.fleet.List() {
		placed, err := m.store.ExpectedOn(ctx, org, node.GetId())
		list, failure = append(list, placed...), cmp.Or(failure, err)
	}
	after, err := m.store.Pending(ctx, org)
	if err := cmp.Or(failure, err); err != nil {
		return nil, err
	}
	return m.store.Sessions(ctx, org, append(list, after...))
}

// halt pauses all that runs at once, since storing it may take a while.
func (m *Manager) halt(ctx context.Context, org string) error {
	sessions, err := m.active(ctx, org)
	for _, session := range sessions {
		if idle(session) && session.GetState() == running && m.barred(org) != nil {
			p := m.newPlan(org)
			p.txn.MarkHalted(session.GetId(), running)
			p.begin(session, &recordv1.Operation{Kind: opPause, Reason: revokedReason})
			m.inBackground(p)
		}
	}
	return err
}

// save stores what only nodes have, the sessions' present states first. Once nothing is
// left it has the key forgotten, without waiting for the time that was allowed.
func (m *Manager) save(ctx context.Context, org string) error {
	r, err := m.OwnKey(ctx, org)
	if err != nil || !r.Revoked() {
		return err
	}
	ctx, cancel := context.WithDeadline(ctx, r.GetRevocation().GetForgetTime().AsTime())
	defer cancel()
	noticed := time.Since(r.GetStateTime().AsTime()) > revocationNotice
	active, err := m.active(ctx, org)
	if err != nil {
		return err
	}
	unsuspended := onEachNode(active, func(session *store.Session) error { return m.suspendRevoked(ctx, session) })
	// A session with snapshots to store always has its next turn planned.
	holders, err := m.due(ctx, org, store.Never)
	unstored := onEachNode(holders, func(session *store.Session) error { return m.storeHistory(ctx, session) })
	if err := cmp.Or(unsuspended, err, unstored, m.fileAll(ctx, org)); err != nil || len(active) > 0 || !noticed {
		return err
	}
	return m.store.OwnKeys().Update(ctx, org, func(now ownkey.Record, _ *database.Txn) error {
		if proto.Equal(now.GetRevocation(), r.GetRevocation()) {
			now.Revocation.ForgetTime = timestamppb.Now()
		}
		return nil
	})
}

// onEachNode does all that it can, for a few of each node's sessions at a time.
func onEachNode(sessions map[string]*store.Session, do func(*store.Session) error) error {
	byNode := map[string][]*store.Session{}
	for _, id := range slices.Sorted(maps.Keys(sessions)) {
		byNode[sessions[id].GetNode()] = append(byNode[sessions[id].GetNode()], sessions[id])
	}
	var nodes errgroup.Group
	for _, tenants := range byNode {
		nodes.Go(func() error {
			var group errgroup.Group
			group.SetLimit(savesAtOnce)
			for _, session := range tenants {
				group.Go(func() error { return do(session) })
			}
			return group.Wait()
		})
	}
	return nodes.Wait()
}

func (m *Manager) suspendRevoked(ctx context.Context, session *store.Session) error {
	org := session.GetOrganisation()
	// What is in the middle of a long step must not use up the others' time.
	if session.Record.GetOperation().GetStart() != nil || !m.fleet.Alive(session.GetNode()) {
		return nil
	}
	_, _, err := m.change(ctx, request{org: org}, session.GetId(), func(p *plan, session *store.Session) error {
		if hasSandbox(session.GetState()) && m.barred(org) != nil {
			if !session.Record.GetDozing() {
				p.txn.MarkHalted(session.GetId(), session.GetState())
			}
			p.begin(session, &recordv1.Operation{Kind: opSuspend, Reason: revokedReason, DiskFallback: true, Take: p.planTake(session, true, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_SUSPEND)})
		}
		return nil
	})
	if code := status.Code(err); code != codes.ResourceExhausted && code != codes.FailedPrecondition {
		return err
	}
	// If there is no room for its memory, or it has just crashed, its files may still be saved.
	_, _, diskErr := m.change(ctx, request{org: org}, session.GetId(), func(p *plan, session *store.Session) error {
		if !hasSandbox(session.GetState()) {
			return nil
		}
		head, err := m.unchangedHead(ctx, session)
		if err == nil && head == nil {
			p.begin(session, &recordv1.Operation{Kind: opSnapshot, Take: p.planTake(session, false, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_SUSPEND)})
		}
		return err
	})
	return errors.Join(err, diskErr)
}

// storeHistory stores a session's local snapshots, the newest first.
func (m *Manager) storeHistory(ctx context.Context, session *store.Session) error {
	history, failure := m.store.History(ctx, session)
	for _, snapshot := range slices.DeleteFunc(history, retention.Stored) {
		switch {
		case m.barred(session.GetOrganisation()) == nil || ctx.Err() != nil:
			return cmp.Or(ctx.Err(), failure)
		case !m.fleet.Alive(snapshot.GetNode()):
			failure = fmt.Errorf("node %s, which is away, has snapshots of session %s", snapshot.GetNode(), session.GetId())
		case m.fleet.HasSnapshot(snapshot):
			if _, err := m.storeSnapshot(ctx, session, snapshot, false); err != nil && status.Code(err) != codes.NotFound {
				return err
			}
		}
	}
	return failure
}

// revive puts the sessions that a revocation has stopped back as they were.
func (m *Manager) revive(ctx context.Context, org string) error {
	halted, err := m.store.Halted(ctx, org)
	var group errgroup.Group
	group.SetLimit(savesAtOnce)
	for id, was := range halted {
		group.Go(func() error {
			_, _, err := m.change(ctx, request{org: org}, id, func(p *plan, session *store.Session) error {
				switch state := session.GetState(); {
				case state == paused && was == running && session.GetStateReason() == revokedReason:
					return m.planMove(ctx, p, session, opResume, false)
				case state != suspended:
					return nil
				}
				err := m.planMove(ctx, p, session, opRestore, false)
				if err == nil {
					session.Record.Operation.Start.Paused = was == paused
				}
				return err
			})
			// One that cannot run for another reason, such as a full node, wakes when it is used.
			if code := status.Code(err); code == codes.Unavailable || code == codes.Aborted || ctx.Err() != nil || m.barred(org) != nil {
				return err
			}
			txn := m.store.Begin(org)
			txn.UnmarkHalted(id)
			return txn.Commit(ctx)
		})
	}
	return cmp.Or(err, group.Wait())
}
