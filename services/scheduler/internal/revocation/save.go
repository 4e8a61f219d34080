package revocation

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

	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// noticePeriod is how long after a revocation other schedulers may go on starting sandboxes.
const noticePeriod = 2 * time.Second

var forRevocation = lifecycle.Sleep{Cause: state.ByRevokedKey, Reason: state.RevokedKeyReason}

// pauseAll stops every running session at once, because storing them all may take a while.
func (m *Manager) pauseAll(ctx context.Context, org string) error {
	active, err := m.activeSessions(ctx, org)
	for _, session := range active {
		if session.Idle() && session.GetState() == state.Running && m.CheckRevoked(org) != nil {
			p := m.Runner.NewPlan(org)
			p.Txn.MarkHalted(session.GetId(), state.Running)
			if err := p.Pause(session, forRevocation); err != nil {
				return err
			}
			p.Start()
		}
	}
	return err
}

// saveAll uploads everything that only nodes have, starting with the sessions' current states. Once
// nothing is left, it has the key forgotten without waiting for the rest of the grace period.
func (m *Manager) saveAll(ctx context.Context, org string) error {
	key, err := m.Read(ctx, org)
	if err != nil || !isRevoked(key) {
		return err
	}
	forgetTime := key.GetEncryption().GetForgetTime()
	ctx, cancel := context.WithDeadline(ctx, forgetTime.AsTime())
	defer cancel()
	noticed := time.Since(key.GetEncryption().GetStateTime().AsTime()) > noticePeriod
	active, err := m.activeSessions(ctx, org)
	if err != nil {
		return err
	}
	suspendErr := onEachNode(active, func(session *store.Session) error { return m.suspend(ctx, session) })
	// A session with local snapshots always has its next pruning scheduled, so this finds them all.
	scheduled, err := m.Store.DueSessions(ctx, org, store.Never)
	uploadErr := onEachNode(scheduled, func(session *store.Session) error { return m.uploadHistory(ctx, session) })
	if err := cmp.Or(suspendErr, err, uploadErr, m.Snapshots.PersistRecords(ctx, org)); err != nil || len(active) > 0 || !noticed {
		return err
	}
	_, err = m.Service.ForgetRootKey(ctx, &credentialsv1.ForgetRootKeyRequest{Organisation: org, ForgetTime: forgetTime})
	return err
}

// onEachNode calls do for all sessions, a few of each node's at a time, and returns the first error.
func onEachNode(all map[string]*store.Session, do func(*store.Session) error) error {
	byNode := map[string][]*store.Session{}
	for _, id := range slices.Sorted(maps.Keys(all)) {
		byNode[all[id].GetNode()] = append(byNode[all[id].GetNode()], all[id])
	}
	var nodes errgroup.Group
	for _, list := range byNode {
		nodes.Go(func() error {
			var group errgroup.Group
			group.SetLimit(parallelSaves)
			for _, session := range list {
				group.Go(func() error { return do(session) })
			}
			return group.Wait()
		})
	}
	return nodes.Wait()
}

func (m *Manager) suspend(ctx context.Context, session *store.Session) error {
	org := session.GetOrganisation()
	// Waiting for a start or for a silent node would use up the other sessions' time.
	if session.Record.GetOperation().GetStart() != nil || !m.Fleet.Alive(session.GetNode()) {
		return nil
	}
	_, _, err := m.Runner.Change(ctx, idempotency.NoKey(org), session.GetId(), func(p *lifecycle.Plan, session *store.Session) error {
		current := state.Of(session)
		if !state.HasSandbox(current.State) || m.CheckRevoked(org) == nil {
			return nil
		}
		if !current.WakesForStreams() {
			p.Txn.MarkHalted(session.GetId(), current.State)
		}
		return p.Suspend(session, forRevocation, lifecycle.SuspendOptions{DiskFallback: true})
	})
	if code := status.Code(err); code != codes.ResourceExhausted && code != codes.FailedPrecondition {
		return err
	}
	// If there is no room for its memory, or it has just crashed, its files can still be saved.
	_, _, diskErr := m.Runner.Change(ctx, idempotency.NoKey(org), session.GetId(), func(p *lifecycle.Plan, session *store.Session) error {
		if !state.HasSandbox(session.GetState()) {
			return nil
		}
		if head, err := m.Snapshots.UnchangedHead(ctx, session); head != nil || err != nil {
			return err
		}
		return p.Snapshot(session, lifecycle.Take{Cause: coppicev1.SnapshotCause_SNAPSHOT_CAUSE_SUSPEND})
	})
	return errors.Join(err, diskErr)
}

// uploadHistory uploads a session's local snapshots, newest first.
func (m *Manager) uploadHistory(ctx context.Context, session *store.Session) error {
	history, failure := m.Store.History(ctx, session)
	for _, snapshot := range slices.DeleteFunc(history, retention.Stored) {
		switch {
		case m.CheckRevoked(session.GetOrganisation()) == nil || ctx.Err() != nil:
			return cmp.Or(ctx.Err(), failure)
		case !m.Fleet.Alive(snapshot.GetNode()):
			failure = fmt.Errorf("node %s, which is away, has snapshots of session %s", snapshot.GetNode(), session.GetId())
		case m.Fleet.HasSnapshot(snapshot):
			if _, err := m.Snapshots.UploadAndRecord(ctx, session, snapshot, false); err != nil && status.Code(err) != codes.NotFound {
				return err
			}
		}
	}
	return failure
}
