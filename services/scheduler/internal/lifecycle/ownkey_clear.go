package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/ownkey"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// purgeTimeout bounds the wait for a node that hangs.
const purgeTimeout = 30 * time.Second

// Uncleared lists the nodes that a revocation has yet to clear.
func (m *Manager) Uncleared(r ownkey.Record) (nodes []string) {
	for _, node := range m.fleet.List() {
		if r.Revoked() && !slices.Contains(r.GetRevocation().GetClearedNodes(), node.GetId()) {
			nodes = append(nodes, node.GetId())
		}
	}
	return nodes
}

// clear removes an organisation's plain copies from the nodes, once its key is forgotten.
// The records give them up first, so that none names what is gone.
func (m *Manager) clear(ctx context.Context, org string) error {
	// It returns the nodes to clear now, and whether the records may still count on any.
	left := func(r ownkey.Record) (nodes []string, unstopped bool, err error) {
		active, err := m.active(ctx, org)
		if !r.Forgotten() || err != nil {
			return nil, false, err
		}
		if unstopped = len(active) > 0 || !r.GetRevocation().GetStopped(); unstopped {
			r.Revocation.ClearedNodes = nil
		}
		return slices.DeleteFunc(m.Uncleared(r), func(node string) bool { return !m.fleet.Alive(node) }), unstopped, nil
	}
	r, err := m.OwnKey(ctx, org)
	if err != nil {
		return err
	}
	if nodes, unstopped, err := left(r); len(nodes) == 0 && !unstopped {
		return err
	}
	return m.store.OwnKeys().Exclusively(ctx, org, func(r ownkey.Record) error {
		nodes, unstopped, err := left(r)
		if len(nodes) == 0 && !unstopped {
			return err
		}
		sessions, err := m.store.AllSessions(ctx, org)
		if err == nil && unstopped {
			err = m.giveUpAll(ctx, org, sessions)
		}
		if err != nil {
			return err
		}
		var group errgroup.Group
		for i, node := range nodes {
			group.Go(func() error {
				err := m.purge(ctx, org, node, sessions)
				if err != nil {
					nodes[i] = ""
				}
				return err
			})
		}
		failure := group.Wait()
		cleared := slices.Concat(r.GetRevocation().GetClearedNodes(), slices.DeleteFunc(nodes, func(node string) bool { return node == "" }))
		return cmp.Or(m.store.OwnKeys().Update(ctx, org, func(now ownkey.Record, _ *database.Txn) error {
			if now.Revoked() {
				now.Revocation.Stopped, now.Revocation.ClearedNodes = true, cleared
			}
			return nil
		}), failure)
	})
}

func (m *Manager) purge(ctx context.Context, org, node string, sessions []string) error {
	for first := true; first || len(sessions) > 0; first = false {
		batch := sessions[:min(len(sessions), sessionsPerRead)]
		sessions = sessions[len(batch):]
		if err := m.fleet.CallOnce(node, func(conn *grpc.ClientConn) error {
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

func (m *Manager) giveUpAll(ctx context.Context, org string, list []string) error {
	for batch := range slices.Chunk(list, sessionsPerRead) {
		for len(batch) > 0 {
			sessions, err := m.store.Sessions(ctx, org, batch)
			if err != nil {
				return err
			}
			batch = nil
			for id, session := range sessions {
				if err := m.giveUp(ctx, session); errors.Is(err, store.ErrConflict) {
					batch = append(batch, id)
				} else if err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// giveUp takes from a session's record all that only a node has, and says what that cost.
// It waits for no operation: whoever runs one finds the record changed.
func (m *Manager) giveUp(ctx context.Context, session *store.Session) error {
	history, err := m.store.History(ctx, session)
	local := slices.DeleteFunc(slices.Clone(history), retention.Stored)
	op, r := session.Record.GetOperation(), session.Record
	was := cmp.Or(op.GetFrom(), session.GetState())
	if err != nil || (len(local) == 0 && op == nil && !hasSandbox(was) && !r.GetStranded()) {
		return err
	}
	p, head := m.newPlan(session.GetOrganisation()), session.GetHeadSnapshotId()
	withdrawReceipt(p.txn, op)
	if op.GetKind() == opCreate {
		m.erase(p, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_STEP_FAILED, Message: revokedReason})
		return p.txn.Commit(ctx)
	}
	if op.GetTake() != nil {
		p.txn.AddGarbage(store.InStorage, session.SnapshotRef(op.GetTake().GetId()))
	}
	history = forget(p.txn, session, history, local)
	session.State, r.Operation = was, nil
	event := &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_SNAPSHOT_DELETED, Message: fmt.Sprintf("%s before %d snapshots could be stored", revokedReason, len(local))}
	if hasSandbox(was) || r.GetStranded() || session.GetHeadSnapshotId() != head {
		switch {
		case r.GetDozing():
		case was == paused || r.GetRecovery().GetPaused():
			p.txn.MarkHalted(session.GetId(), paused)
		case was == running || r.GetRecovery() != nil:
			p.txn.MarkHalted(session.GetId(), running)
		}
		event = fallBack(session, indexByID(history)[session.GetStoredSnapshotId()])
	}
	if event.GetType() != coppicev1.EventType_EVENT_TYPE_SNAPSHOT_DELETED || len(local) > 0 {
		addEvent(p.txn, session, event)
	}
	p.txn.PutSession(session)
	return p.txn.Commit(ctx)
}

// fallBack leaves a session, whose present state is lost, at its stored snapshot if it has one.
func fallBack(session *store.Session, from *recordv1.Snapshot) *coppicev1.Event {
	const unstored = revokedReason + " before the session could be stored"
	r, stored := session.Record, from.GetSnapshot().GetId()
	r.Recovery, r.Checkpoint, r.UploadTime, r.Stranded, r.Dozing, r.UndoSnapshotId = nil, nil, nil, false, false, from.GetUndoSnapshotId()
	session.HeadSnapshotId, session.StoredSnapshotId = stored, stored
	if from == nil {
		enter(session, failed, unstored+", and its work is lost", 0)
		return &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_FAILED, Message: session.GetStateReason()}
	}
	session.Epoch++
	enter(session, suspended, unstored+", so it lacks any work since "+describeTime(from), 0)
	addLoss(session, &coppicev1.Loss{Message: session.GetStateReason(), FilesLost: true})
	return &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_SUSPENDED, FilesLost: true, SnapshotId: stored, Message: session.GetStateReason()}
}
