// Package drain moves sessions and their snapshots off a node, and removes nodes from the fleet.
package drain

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
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/background"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const (
	// parallelMoves matches the number of uploads that a snapshotter runs, because a moving session waits paused.
	parallelMoves = 3
	// noticePeriod is how long other schedulers may go on placing sandboxes on a draining node.
	noticePeriod = 2 * time.Second
	pollInterval = 250 * time.Millisecond
	// maxNamedFailures bounds the error of a drain.
	maxNamedFailures = 5
)

// Drainer empties nodes.
type Drainer struct {
	Store     *store.Store
	Fleet     *fleet.Fleet
	Jobs      *background.Jobs
	Runner    *lifecycle.Runner
	Snapshots *snapshots.Manager
	Storage   snapshotterv1.SnapshotterServiceClient

	// handovers holds, by node, the id of the last handover that this scheduler has completed.
	handovers sync.Map
}

// progress counts what one drain has done.
type progress struct {
	moved, suspended, stored atomic.Uint32

	mu sync.Mutex
	// diskOnly holds the sessions that left without their memory.
	diskOnly []string
}

// Drain leaves a node with nothing that storage or another node does not have.
func (d *Drainer) Drain(ctx context.Context, req *coppicev1.DrainNodeRequest) (*coppicev1.DrainNodeResponse, error) {
	node, done := req.GetNode(), &progress{}
	if err := d.Fleet.SetDraining(ctx, node, true); err != nil {
		return nil, err
	}
	if !d.Fleet.Alive(node) {
		return nil, status.Errorf(codes.FailedPrecondition, "node %s is lost, so nothing can be moved from it: it stays draining, and can be removed", node)
	}
	if err := d.moveSessions(ctx, node, req.GetSuspend(), done); err != nil {
		return nil, err
	}
	err := d.uploadSnapshots(ctx, node, done)
	return &coppicev1.DrainNodeResponse{Moved: done.moved.Load(), Suspended: done.suspended.Load(), StoredSnapshots: done.stored.Load(), DiskOnlySessionIds: done.diskOnly}, err
}

// ContinueHandover drains a node that is shutting down, in the background. It returns the id of
// the handover once that is complete, and until then an empty string.
func (d *Drainer) ContinueHandover(node, handover string) (completed string) {
	if last, _ := d.handovers.Load(node); last == handover {
		return handover
	}
	d.Jobs.Start("empty node "+node, background.LongJob, func(ctx context.Context) error {
		done := &progress{}
		if err := d.moveSessions(ctx, node, true, done); err != nil || handover == "" {
			return err
		}
		if err := d.uploadSnapshots(ctx, node, done); err != nil {
			return err
		}
		d.handovers.Store(node, handover)
		return nil
	})
	return ""
}

// moveSessions moves all sessions off a draining node. With orSuspend, one that cannot move is suspended.
func (d *Drainer) moveSessions(ctx context.Context, node string, orSuspend bool, done *progress) error {
	for began := time.Now(); ; {
		noticed := time.Since(began) > noticePeriod
		// The sessions that were found are moved even if some organisations are unreachable.
		found, listErr := d.sessionsOn(ctx, node)
		if len(found) == 0 && noticed {
			return listErr
		}
		moveErr := forEach(found, node, func(session *store.Session) error { return d.moveSession(ctx, node, session, orSuspend, done) })
		if err := cmp.Or(moveErr, listErr); err != nil {
			return err
		}
		if err := rpc.Sleep(ctx, pollInterval); err != nil {
			return err
		}
		if described, err := d.Fleet.Get(node); err != nil || !described.GetDraining() {
			return status.Errorf(codes.Aborted, "node %s is no longer draining", node)
		}
	}
}

func (d *Drainer) moveSession(ctx context.Context, node string, session *store.Session, orSuspend bool, done *progress) error {
	// Uploading the last full snapshot while the session still runs shortens its pause.
	if checkpoint, _ := d.Store.SnapshotIfExists(ctx, session, session.Record.GetCheckpoint().GetSnapshot().GetSnapshotId()); checkpoint != nil && !retention.Stored(checkpoint) {
		_, _ = d.Snapshots.UploadAndRecord(ctx, session, checkpoint, false) // If this fails, the move uploads everything.
	}
	leave := func(count *atomic.Uint32, decide func(*lifecycle.Plan, *store.Session) error) error {
		_, receipt, err := d.Runner.Change(ctx, idempotency.NoKey(session.GetOrganisation()), session.GetId(), func(p *lifecycle.Plan, session *store.Session) error {
			if !state.Owns(node, session) {
				return nil
			}
			return decide(p, session)
		})
		if receipt.GetSnapshotId() != "" {
			count.Add(1)
			if taken, _ := d.Store.SnapshotIfExists(ctx, session, receipt.GetSnapshotId()); taken != nil && !retention.Full(taken) {
				done.mu.Lock()
				done.diskOnly = append(done.diskOnly, session.GetId())
				done.mu.Unlock()
			}
		}
		if _, gone := d.Store.Session(ctx, session.GetOrganisation(), session.GetId()); status.Code(gone) == codes.NotFound {
			return nil
		}
		return err
	}
	err := leave(&done.moved, (*lifecycle.Plan).Move)
	if err != nil && orSuspend {
		return leave(&done.suspended, func(p *lifecycle.Plan, session *store.Session) error {
			return p.Suspend(session, lifecycle.Requested, lifecycle.SuspendOptions{DiskFallback: true})
		})
	}
	return err
}

// uploadSnapshots uploads the snapshots that only the node has. It fails if the node also has work that is in no snapshot.
func (d *Drainer) uploadSnapshots(ctx context.Context, node string, done *progress) error {
	return cmp.Or(d.checkNoneStranded(ctx, node), d.eachOrganisation(ctx, func(org string) error {
		// A session with local snapshots always has its next pruning scheduled, so this finds them all.
		scheduled, err := d.Store.DueSessions(ctx, org, store.Never)
		if err != nil {
			return err
		}
		var holders []*store.Session
		for _, session := range scheduled {
			if slices.Contains(session.Record.GetNodes(), node) {
				holders = append(holders, session)
			}
		}
		return forEach(holders, node, func(session *store.Session) error { return d.uploadHistory(ctx, node, session, done) })
	}))
}

func (d *Drainer) uploadHistory(ctx context.Context, node string, session *store.Session, done *progress) error {
	history, err := d.Store.History(ctx, session)
	for _, snapshot := range slices.Backward(history) {
		if snapshot.GetNode() != node || retention.Stored(snapshot) || !d.Fleet.HasSnapshot(snapshot) {
			continue
		}
		if _, err := d.Snapshots.UploadAndRecord(ctx, session, snapshot, true); err == nil {
			done.stored.Add(1)
		} else if status.Code(err) != codes.NotFound {
			return err
		}
	}
	return err
}

// forEach calls do for all of a node's sessions, and returns one error that lists the failures.
func forEach(list []*store.Session, node string, do func(*store.Session) error) error {
	var mu sync.Mutex
	var failures []string
	var group errgroup.Group
	group.SetLimit(parallelMoves)
	for _, session := range list {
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
		len(failures), node, strings.Join(failures[:min(len(failures), maxNamedFailures)], "\n"))
}
