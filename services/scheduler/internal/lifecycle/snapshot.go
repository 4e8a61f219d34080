package lifecycle

import (
	"context"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/rpc"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// maxSnapshots is where a session is refused more. Retention keeps it far below
// that, but for those that callers asked for.
const maxSnapshots = 10_000

// Snapshot captures a session.
func (m *Manager) Snapshot(ctx context.Context, org string, req *coppicev1.CreateSnapshotRequest) (*coppicev1.Snapshot, error) {
	session, receipt, err := m.change(ctx, newRequest(org, req), req.GetSession(), func(p *plan, session *store.Session) error {
		if err := machine[opSnapshot].allows(session); err != nil {
			return err
		}
		err := checkName(req.GetName(), ids.Snapshot, func() error {
			_, err := m.store.Snapshot(ctx, session, req.GetName())
			return err
		})
		if err != nil {
			return err
		}
		if count, err := m.store.CountSnapshots(ctx, session); err != nil {
			return err
		} else if count >= maxSnapshots {
			return status.Errorf(codes.ResourceExhausted, "session %s has %d snapshots, which is the most: delete some", session.GetId(), count)
		}
		take := p.planTake(session, req.GetKind() == coppicev1.SnapshotKind_SNAPSHOT_KIND_FULL, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_REQUEST)
		take.Name = req.GetName()
		p.begin(session, &recordv1.Operation{Kind: opSnapshot, Take: take})
		return nil
	})
	if err != nil {
		return nil, err
	}
	snapshot, err := m.store.Snapshot(ctx, session, receipt.GetSnapshotId())
	if err != nil || !req.GetWaitStored() || retention.Stored(snapshot) {
		return snapshot.GetSnapshot(), err
	}
	stored, err := m.storeSnapshot(ctx, session, snapshot, false)
	return stored, rpc.Wrap(goneMeanwhile(err), "snapshot "+receipt.GetSnapshotId()+" was taken, but could not be stored")
}

// planTake describes the snapshot that an operation will take.
func (p *plan) planTake(session *store.Session, full bool, cause coppicev1.SnapshotCause) *coppicev1.Snapshot {
	take := &coppicev1.Snapshot{
		Id:               ids.Snapshot.New(),
		SessionId:        session.GetId(),
		Kind:             coppicev1.SnapshotKind_SNAPSHOT_KIND_DISK,
		Cause:            cause,
		ParentSnapshotId: session.GetHeadSnapshotId(),
	}
	if full {
		take.Kind = coppicev1.SnapshotKind_SNAPSHOT_KIND_FULL
	}
	p.receipt.SnapshotId = take.GetId()
	return take
}

// storeSnapshot uploads a snapshot. That is no operation: the session need not wait.
func (m *Manager) storeSnapshot(ctx context.Context, of *store.Session, snapshot *recordv1.Snapshot, background bool) (*coppicev1.Snapshot, error) {
	if err := m.uploadSnapshot(ctx, of, snapshot, background); err != nil {
		return nil, err
	}
	id := snapshot.GetSnapshot().GetId()
	// A caller who has gone must not leave it stored and unrecorded.
	_, err := m.edit(m.life, of.GetOrganisation(), of.GetId(), func(txn *store.Txn, session *store.Session) (err error) {
		if snapshot, err = m.store.Snapshot(ctx, session, id); err != nil {
			return err
		}
		if better, err := m.betterToComeBackTo(ctx, session, id); err != nil {
			return err
		} else if better {
			noteStored(session, snapshot.GetSnapshot())
		}
		news := !retention.Stored(snapshot) && (!background || retention.Requested(snapshot))
		snapshot.Snapshot.Durability = coppicev1.Durability_DURABILITY_STORED
		txn.PutSnapshot(snapshot)
		if news {
			addEvent(txn, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_SNAPSHOT_STORED, SnapshotId: id})
		}
		return nil
	})
	if err == nil && !background {
		err = m.fileNow(ctx, of)
	}
	return snapshot.GetSnapshot(), err
}

// betterToComeBackTo reports whether the present state descends from a snapshot more
// nearly than from the stored one. What a rollback left behind is no ancestor at all.
func (m *Manager) betterToComeBackTo(ctx context.Context, session *store.Session, id string) (bool, error) {
	at := session.GetHeadSnapshotId()
	if at != id {
		history, err := m.store.History(ctx, session)
		if err != nil {
			return false, err
		}
		for byID := indexByID(history); at != id && at != "" && at != session.GetStoredSnapshotId(); {
			at = byID[at].GetSnapshot().GetParentSnapshotId()
		}
	}
	return at == id, nil
}

// DeleteSnapshot removes a snapshot that its session does not need.
func (m *Manager) DeleteSnapshot(ctx context.Context, org string, req *coppicev1.DeleteSnapshotRequest) error {
	_, _, err := m.change(ctx, newRequest(org, req), req.GetSession(), func(p *plan, session *store.Session) error {
		return m.planDeleteSnapshot(ctx, p, session, req.GetSnapshot())
	})
	return err
}

func (m *Manager) planDeleteSnapshot(ctx context.Context, p *plan, session *store.Session, idOrName string) error {
	snapshot, err := m.store.Snapshot(ctx, session, idOrName)
	if err != nil {
		return err
	}
	id := snapshot.GetSnapshot().GetId()
	isHead, isNewestStored := id == session.GetHeadSnapshotId(), id == session.GetStoredSnapshotId()
	if (isHead || isNewestStored) && !hasSandbox(session.GetState()) {
		return status.Errorf(codes.FailedPrecondition, "session %s needs snapshot %s in order to be restored: restore it first, or delete the session", session.GetId(), id)
	}
	history, err := m.store.History(ctx, session)
	if err != nil {
		return err
	}
	forget(p.txn, session, history, retention.History{snapshot})
	p.txn.PutSession(session)
	addEvent(p.txn, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_SNAPSHOT_DELETED, SnapshotId: id})
	return nil
}

// forget removes snapshots from a history, has what pointed at them point at their
// nearest ancestor, and returns the rest. PutSession must follow.
func forget(txn *store.Txn, session *store.Session, history, doomed retention.History) retention.History {
	gone := indexByID(doomed)
	for id, snapshot := range gone {
		txn.DeleteSnapshot(snapshot)
		nodes := []string{snapshot.GetNode()}
		if retention.Stored(snapshot) {
			nodes = append([]string{store.InStorage}, session.Record.GetNodes()...)
		}
		for _, node := range nodes {
			txn.AddGarbage(node, session.SnapshotRef(id))
		}
	}

	history = slices.DeleteFunc(history, func(s *recordv1.Snapshot) bool { return gone[s.GetSnapshot().GetId()] != nil })
	for _, s := range history {
		if parent, detour := s.GetSnapshot().GetParentSnapshotId(), s.GetDetour().GetSnapshotId(); gone[parent] != nil || gone[detour] != nil {
			if s.Snapshot.ParentSnapshotId = survivor(gone, parent); detour != "" {
				s.Detour.SnapshotId = survivor(gone, detour)
			}
			txn.PutSnapshot(s)
		}
	}
	session.HeadSnapshotId = survivor(gone, session.GetHeadSnapshotId())
	if gone[session.GetStoredSnapshotId()] != nil {
		session.StoredSnapshotId = ""
		if i := slices.IndexFunc(history, retention.Stored); i >= 0 {
			session.StoredSnapshotId = history[i].GetSnapshot().GetId()
		}
	}
	return history
}

// survivor is a snapshot's id, or if that is gone its nearest ancestor's.
func survivor(gone map[string]*recordv1.Snapshot, id string) string {
	for gone[id] != nil {
		id = gone[id].GetSnapshot().GetParentSnapshotId()
	}
	return id
}
