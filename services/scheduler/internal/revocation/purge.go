package revocation

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"

	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const (
	// purgeTimeout bounds the wait for a node that hangs.
	purgeTimeout     = 30 * time.Second
	sessionsPerBatch = 1000
)

// UnpurgedNodes lists the nodes that may still have unencrypted data under a revoked key.
func (m *Manager) UnpurgedNodes(key *credentialsv1.OwnKeyState) (nodes []string) {
	for _, node := range m.Fleet.List() {
		if isRevoked(key) && !slices.Contains(key.GetClearedNodes(), node.GetId()) {
			nodes = append(nodes, node.GetId())
		}
	}
	return nodes
}

// purgeNodes removes an organisation's unencrypted data from the nodes, once its key is forgotten.
// The records are changed first, so that none of them refers to data that is gone.
func (m *Manager) purgeNodes(ctx context.Context, org string) error {
	key, err := m.Read(ctx, org)
	if err != nil {
		return err
	}
	if nodes, inUse, err := m.leftToPurge(ctx, org, key); len(nodes) == 0 && !inUse {
		return err
	}
	return m.withLock(ctx, org, func(ctx context.Context, key *credentialsv1.OwnKeyState) (*credentialsv1.CleanupResult, error) {
		nodes, inUse, err := m.leftToPurge(ctx, org, key)
		if len(nodes) == 0 && !inUse {
			return nil, err
		}
		all, err := m.Store.SnapshotOwners(ctx, org)
		if err == nil && inUse {
			err = m.dropAllLocalState(ctx, org, all)
		}
		if err != nil {
			return nil, err
		}
		var group errgroup.Group
		for i, node := range nodes {
			group.Go(func() error {
				err := m.purge(ctx, org, node, all)
				if err != nil {
					nodes[i] = ""
				}
				return err
			})
		}
		failure := group.Wait()
		purged := slices.DeleteFunc(nodes, func(node string) bool { return node == "" })
		return &credentialsv1.CleanupResult{ClearedNodes: slices.Concat(key.GetClearedNodes(), purged)}, failure
	})
}

// leftToPurge returns the reachable nodes that need a purge, and whether any record may still refer to data on a node.
func (m *Manager) leftToPurge(ctx context.Context, org string, key *credentialsv1.OwnKeyState) (nodes []string, inUse bool, _ error) {
	active, err := m.activeSessions(ctx, org)
	if !key.GetForgotten() || err != nil {
		return nil, false, err
	}
	if inUse = len(active) > 0 || key.GetEncryption().GetState() != coppicev1.EncryptionState_ENCRYPTION_STATE_REVOKED; inUse {
		key.ClearedNodes = nil
	}
	return slices.DeleteFunc(m.UnpurgedNodes(key), func(node string) bool { return !m.Fleet.Alive(node) }), inUse, nil
}

// purge calls the node at least once, even if the organisation has no sessions.
func (m *Manager) purge(ctx context.Context, org, node string, sessionIDs []string) error {
	for first := true; first || len(sessionIDs) > 0; first = false {
		batch := sessionIDs[:min(len(sessionIDs), sessionsPerBatch)]
		sessionIDs = sessionIDs[len(batch):]
		if err := m.Fleet.CallOnce(node, func(conn *grpc.ClientConn) error {
			ctx, cancel := context.WithTimeout(ctx, purgeTimeout)
			defer cancel()
			_, err := nodev1.NewSandboxServiceClient(conn).Purge(ctx, &nodev1.PurgeRequest{Organisation: org, SessionIds: batch})
			return err
		}); err != nil {
			return err
		}
	}
	return nil
}

func (m *Manager) dropAllLocalState(ctx context.Context, org string, sessionIDs []string) error {
	for batch := range slices.Chunk(sessionIDs, sessionsPerBatch) {
		for len(batch) > 0 {
			found, err := m.Store.Sessions(ctx, org, batch)
			if err != nil {
				return err
			}
			batch = nil
			for id, session := range found {
				if err := m.dropLocalState(ctx, session); errors.Is(err, store.ErrConflict) {
					batch = append(batch, id)
				} else if err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// dropLocalState removes from a session's record everything that only a node has, and records what
// was lost. It does not wait for an operation, which then fails at its next write.
func (m *Manager) dropLocalState(ctx context.Context, session *store.Session) error {
	history, err := m.Store.History(ctx, session)
	local := slices.DeleteFunc(slices.Clone(history), retention.Stored)
	op, before := session.Record.GetOperation(), state.Of(session)
	if err != nil || (len(local) == 0 && op == nil && !before.NeedsNode()) {
		return err
	}
	p, head := m.Runner.NewPlan(session.GetOrganisation()), session.GetHeadSnapshotId()
	idempotency.Withdraw(p.Txn, op.GetReceiptId())
	if before.State == state.Creating {
		// Only the transaction is committed, since the purge destroys the sandbox.
		p.Delete(session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_STEP_FAILED, Message: state.RevokedKeyReason})
		return p.Txn.Commit(ctx)
	}
	if op.GetTake() != nil {
		p.Txn.AddGarbage(store.InStorage, session.SnapshotRef(op.GetTake().GetId()))
	}
	history = snapshots.Remove(p.Txn, session, history, local)
	state.End(session)
	if before.NeedsNode() || session.GetHeadSnapshotId() != head {
		switch {
		case before.WakesForStreams():
		case before.State == state.Paused || before.Recovery.GetPaused():
			p.Txn.MarkHalted(session.GetId(), state.Paused)
		case before.State == state.Running || before.Recovery != nil:
			p.Txn.MarkHalted(session.GetId(), state.Running)
		}
		if err := fallBackTo(p.Txn, session, snapshots.ByID(history)[session.GetStoredSnapshotId()]); err != nil {
			return err
		}
	} else if len(local) > 0 {
		state.AddEvent(p.Txn, session, &coppicev1.Event{
			Type: coppicev1.EventType_EVENT_TYPE_SNAPSHOT_DELETED, Message: fmt.Sprintf("%s before %d snapshots could be stored", state.RevokedKeyReason, len(local)),
		})
	}
	p.Txn.PutSession(session)
	return p.Txn.Commit(ctx)
}

// fallBackTo leaves a session, whose current state is lost, suspended at a stored snapshot. If that is nil, the session fails.
func fallBackTo(txn *store.Txn, session *store.Session, stored *recordv1.Snapshot) error {
	const unsaved = state.RevokedKeyReason + " before the session could be stored"
	id := stored.GetSnapshot().GetId()
	session.HeadSnapshotId, session.StoredSnapshotId = id, id
	session.Record.Checkpoint, session.Record.UploadTime, session.Record.UndoSnapshotId = nil, nil, stored.GetUndoSnapshotId()

	next := state.Status{State: state.Failed, Failure: state.KeyRevoked, Reason: unsaved + ", and its work is lost"}
	event := &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_FAILED}
	if stored != nil {
		next = state.Status{State: state.Suspended, Pause: state.ByRevokedKey, Reason: unsaved + ", so it lacks any work since " + snapshots.Describe(stored)}
		event = &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_SUSPENDED, FilesLost: true, SnapshotId: id}
		session.Epoch++
		state.AddLoss(session, &coppicev1.Loss{Message: next.Reason, FilesLost: true})
	}
	if err := state.Transition(session, state.LocalDataPurged, next); err != nil {
		return err
	}
	event.Message = next.Reason
	state.AddEvent(txn, session, event)
	return nil
}
