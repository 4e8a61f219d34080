package lifecycle

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const (
	// movesAtOnce is as many uploads as a snapshotter runs, since a move waits paused.
	movesAtOnce = 3
	// drainNotice is how long other schedulers may go on placing sandboxes on the node.
	drainNotice = 2 * reconcileEvery
	// namedFailures bounds the error of a drain.
	namedFailures = 5
)

type drainTally struct {
	moved, suspended, stored atomic.Uint32

	mu sync.Mutex
	// diskOnly holds the sessions that left without their memory.
	diskOnly []string
}

// Drain leaves a node with nothing that storage or another node does not have.
func (m *Manager) Drain(ctx context.Context, req *coppicev1.DrainNodeRequest) (*coppicev1.DrainNodeResponse, error) {
	node, tally := req.GetNode(), &drainTally{}
	if err := m.fleet.SetDraining(ctx, node, true); err != nil {
		return nil, err
	}
	if !m.fleet.Alive(node) {
		return nil, status.Errorf(codes.FailedPrecondition, "node %s is lost, so nothing can be moved from it: it stays draining, and can be removed", node)
	}
	if err := m.evacuate(ctx, node, req.GetSuspend(), tally); err != nil {
		return nil, err
	}
	err := m.storeTheRest(ctx, node, tally)
	return &coppicev1.DrainNodeResponse{Moved: tally.moved.Load(), Suspended: tally.suspended.Load(), StoredSnapshots: tally.stored.Load(), DiskOnlySessionIds: tally.diskOnly}, err
}

// storeTheRest stores what an evacuated node still has, and fails if that is not all its work.
func (m *Manager) storeTheRest(ctx context.Context, node string, tally *drainTally) error {
	return cmp.Or(m.requireNoneStranded(ctx, node), m.storeLocalOn(ctx, node, tally))
}

// requireNoneStranded refuses to let a node go that has the only disk of a failed session.
func (m *Manager) requireNoneStranded(ctx context.Context, node string) error {
	return m.eachOrganisation(func(ctx context.Context, org string) error {
		expected, expectedErr := m.store.ExpectedOn(ctx, org, node)
		sessions, err := m.store.Sessions(ctx, org, expected)
		for id, session := range sessions {
			if session.Record.GetStranded() {
				return status.Errorf(codes.FailedPrecondition, "node %s has the newest work of session %s, which is not saved yet (%s): mend that or delete the session, and try again",
					node, id, session.GetStateReason())
			}
		}
		return cmp.Or(expectedErr, err)
	})(ctx)
}

// seeOff goes on emptying a node that is leaving, and returns its handover once that is complete.
func (m *Manager) seeOff(node, handover string) (completed string) {
	if last, _ := m.handovers.Load(node); last == handover {
		return handover
	}
	m.chore("empty node "+node, stepsTimeout, func(ctx context.Context) error {
		tally := &drainTally{}
		if err := m.evacuate(ctx, node, true, tally); err != nil || handover == "" {
			return err
		}
		if err := m.storeTheRest(ctx, node, tally); err != nil {
			return err
		}
		m.handovers.Store(node, handover)
		return nil
	})
	return ""
}

// storeLocalOn stores the snapshots that only a node has.
func (m *Manager) storeLocalOn(ctx context.Context, node string, tally *drainTally) error {
	return m.eachOrganisation(func(ctx context.Context, org string) error {
		// A session with snapshots to store always has its next turn planned.
		sessions, err := m.due(ctx, org, store.Never)
		if err != nil {
			return err
		}
		var holders []*store.Session
		for _, session := range sessions {
			if slices.Contains(session.Record.GetNodes(), node) {
				holders = append(holders, session)
			}
		}
		return each(holders, node, func(session *store.Session) error { return m.storeAllOn(ctx, node, session, tally) })
	})(ctx)
}

// each does all that it can for a node's sessions, and says what is left.
func each(sessions []*store.Session, node string, do func(*store.Session) error) error {
	var mu sync.Mutex
	var failures []string
	var group errgroup.Group
	group.SetLimit(movesAtOnce)
	for _, session := range sessions {
		group.Go(func() error {
			if err := do(session); err != nil {
				mu.Lock()
				defer mu.Unlock()
				failures = append(failures, fmt.Sprintf("%s: %s", session.GetId(), status.Convert(err).Message()))
			}
			return nil
		})
	}
	if _ = group.Wait(); len(failures) == 0 {
		return nil
	}
	return status.Errorf(codes.FailedPrecondition, "%d sessions still need node %s, which stays draining; make room and drain it again, or have them suspended\n%s",
		len(failures), node, strings.Join(failures[:min(len(failures), namedFailures)], "\n"))
}

// evacuate moves a draining node's sessions away.
func (m *Manager) evacuate(ctx context.Context, node string, orSuspend bool, tally *drainTally) error {
	for began := time.Now(); ; {
		noticed := time.Since(began) > drainNotice
		// The sessions that were found are moved even if some organisations are unreachable.
		sessions, listErr := m.tenants(ctx, node)
		if len(sessions) == 0 && noticed {
			return listErr
		}
		moveErr := each(sessions, node, func(session *store.Session) error { return m.moveAway(ctx, node, session, orSuspend, tally) })
		if err := cmp.Or(moveErr, listErr); err != nil {
			return err
		}
		if err := rpc.Sleep(ctx, reconcileEvery/4); err != nil {
			return err
		}
		if described, err := m.fleet.Get(node); err != nil || !described.GetDraining() {
			return status.Errorf(codes.Aborted, "node %s is no longer draining", node)
		}
	}
}

// tenants lists the sessions that have a sandbox on a node, or may be about to.
func (m *Manager) tenants(ctx context.Context, node string) (tenants []*store.Session, _ error) {
	var mu sync.Mutex
	err := m.eachOrganisation(func(ctx context.Context, org string) error {
		// An operation takes its session from one of these lists to the other and back.
		before, beforeErr := m.store.Pending(ctx, org)
		placed, placedErr := m.store.PlacedOn(ctx, org, node)
		after, afterErr := m.store.Pending(ctx, org)
		sessions, err := m.store.Sessions(ctx, org, slices.Concat(before, placed, after))
		mu.Lock()
		defer mu.Unlock()
		for _, session := range sessions {
			if Owns(node, session) {
				tenants = append(tenants, session)
			}
		}
		return cmp.Or(beforeErr, placedErr, afterErr, err)
	})(ctx)
	return tenants, err
}

func (m *Manager) moveAway(ctx context.Context, node string, session *store.Session, orSuspend bool, tally *drainTally) error {
	// What is sent while the session runs need not be while it is paused.
	if checkpoint, _ := m.snapshotIfAny(ctx, session, session.Record.GetCheckpoint().GetSnapshot().GetSnapshotId()); checkpoint != nil && !retention.Stored(checkpoint) {
		_, _ = m.storeSnapshot(ctx, session, checkpoint, false) // or else the move sends it
	}
	leave := func(count *atomic.Uint32, decide func(*plan, *store.Session) error) error {
		_, receipt, err := m.change(ctx, request{org: session.GetOrganisation()}, session.GetId(), func(p *plan, session *store.Session) error {
			if !Owns(node, session) {
				return nil
			}
			return decide(p, session)
		})
		if receipt.GetSnapshotId() != "" {
			count.Add(1)
			if taken, _ := m.snapshotIfAny(ctx, session, receipt.GetSnapshotId()); taken != nil && !retention.Full(taken) {
				tally.mu.Lock()
				tally.diskOnly = append(tally.diskOnly, session.GetId())
				tally.mu.Unlock()
			}
		}
		if _, gone := m.store.Session(ctx, session.GetOrganisation(), session.GetId()); status.Code(gone) == codes.NotFound {
			return nil
		}
		return err
	}
	err := leave(&tally.moved, m.planMoveAway)
	if err != nil && orSuspend {
		return leave(&tally.suspended, func(p *plan, session *store.Session) error {
			return m.planSuspend(ctx, p, session, &coppicev1.SuspendSessionRequest{DiskFallback: true})
		})
	}
	return err
}

func (m *Manager) planMoveAway(p *plan, session *store.Session) (err error) {
	op := &recordv1.Operation{Kind: opMove, DiskFallback: true, Take: p.planTake(session, true, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_MOVE)}
	from := &recordv1.Snapshot{Snapshot: op.GetTake(), Node: session.GetNode(), Info: m.fleet.ExpectedSnapshotInfo(session.Session), UndoSnapshotId: session.Record.GetUndoSnapshotId()}
	if op.Start, err = m.planStart(session, session.GetSize(), from, false, session.GetNode()); err != nil {
		return err
	}
	op.Start.Paused = session.GetState() == paused
	p.begin(session, op)
	return nil
}

func (m *Manager) storeAllOn(ctx context.Context, node string, session *store.Session, tally *drainTally) error {
	history, err := m.store.History(ctx, session)
	for _, snapshot := range slices.Backward(history) {
		if snapshot.GetNode() != node || retention.Stored(snapshot) || !m.fleet.HasSnapshot(snapshot) {
			continue
		}
		if _, err := m.storeSnapshot(ctx, session, snapshot, true); err == nil {
			tally.stored.Add(1)
		} else if status.Code(err) != codes.NotFound {
			return err
		}
	}
	return err
}

// DeleteNode ends a node's enrolment, and forgets it once it has no sessions.
func (m *Manager) DeleteNode(ctx context.Context, req *coppicev1.DeleteNodeRequest) error {
	node := req.GetNode()
	if _, err := m.fleet.Refresh(ctx); err != nil {
		return err
	}
	described, unknown := m.fleet.Get(node)
	member, memberErr := m.store.Member(ctx, node)
	tenants, tenantsErr := m.tenants(ctx, node)
	switch err := cmp.Or(memberErr, tenantsErr); {
	case err != nil:
		return err
	case member == nil && unknown != nil:
		return unknown
	case !m.fleet.Alive(node):
	case !m.fleet.Remote():
		return status.Errorf(codes.FailedPrecondition, "node %s is this machine's own", node)
	case !req.GetForce() && (len(tenants) > 0 || !described.GetDraining()):
		return status.Errorf(codes.FailedPrecondition, "node %s is in use: drain it first, or force it and lose its sessions' work since their last uploads", node)
	case !req.GetForce():
		if err := m.requireNoneStranded(ctx, node); err != nil {
			return err
		}
	}
	if err := m.store.DeleteMember(ctx, node); err != nil {
		return err
	}
	if err := m.store.SetDraining(ctx, node, true); err != nil {
		return err
	}
	return m.forgetIfDeleted(ctx, node)
}

// forgetIfDeleted keeps a node on record for as long as sessions have to be taken from it.
func (m *Manager) forgetIfDeleted(ctx context.Context, node string) error {
	if member, err := m.store.Member(ctx, node); member != nil || err != nil {
		return err
	}
	if tenants, err := m.tenants(ctx, node); len(tenants) > 0 || err != nil {
		return err
	}
	if err := m.store.DeleteNode(ctx, node); err != nil {
		return err
	}
	m.chore("remove the runtime build of node "+node, stepsTimeout, func(ctx context.Context) error {
		_, err := m.peers.Storage.Delete(ctx, &snapshotterv1.DeleteRequest{Ref: &snapshotterv1.ImageRef{Name: "runtimes/" + node}})
		return err
	})
	_, err := m.fleet.Refresh(ctx)
	return err
}
