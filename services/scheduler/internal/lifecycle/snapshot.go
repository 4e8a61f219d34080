package lifecycle

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/rpc"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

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
		take := p.planTake(session, req.GetKind() == coppicev1.SnapshotKind_SNAPSHOT_KIND_FULL, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_REQUEST)
		take.Name = req.GetName()
		p.begin(session, &recordv1.Operation{Kind: opSnapshot, Take: take})
		return nil
	})
	if err != nil {
		return nil, err
	}
	snapshot, err := m.store.Snapshot(ctx, session, receipt.GetSnapshotId())
	if err != nil || !req.GetWaitStored() || isStored(snapshot) {
		return snapshot.GetSnapshot(), err
	}
	// The upload is no operation: the session need not wait for it.
	if err := m.uploadSnapshot(ctx, session, snapshot); err != nil {
		return nil, rpc.Wrap(err, "snapshot "+receipt.GetSnapshotId()+" was taken, but could not be stored")
	}
	return m.markStored(ctx, session, receipt.GetSnapshotId())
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

func (m *Manager) markStored(ctx context.Context, of *store.Session, id string) (*coppicev1.Snapshot, error) {
	var snapshot *recordv1.Snapshot
	_, _, err := m.change(ctx, request{org: of.GetOrganisation()}, of.GetId(), func(p *plan, session *store.Session) (err error) {
		if snapshot, err = m.store.Snapshot(ctx, session, id); err != nil {
			return err
		}
		newest, err := m.store.Snapshot(ctx, session, session.GetStoredSnapshotId())
		if err != nil && status.Code(err) != codes.NotFound {
			return err
		}
		if newest.GetSnapshot().GetCreateTime().AsTime().Before(snapshot.GetSnapshot().GetCreateTime().AsTime()) {
			session.StoredSnapshotId = id
		}
		snapshot.Snapshot.Durability = coppicev1.Durability_DURABILITY_STORED
		p.txn.PutSnapshot(snapshot)
		p.txn.PutSession(session)
		addEvent(p.txn, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_SNAPSHOT_STORED, SnapshotId: id})
		return nil
	})
	return snapshot.GetSnapshot(), err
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
	if isHead {
		parent, err := m.store.Snapshot(ctx, session, snapshot.GetSnapshot().GetParentSnapshotId())
		if err != nil && status.Code(err) != codes.NotFound {
			return err
		}
		session.HeadSnapshotId = parent.GetSnapshot().GetId()
	}
	if isNewestStored {
		if session.StoredSnapshotId, err = m.newestStored(ctx, session, id); err != nil {
			return err
		}
	}
	p.txn.DeleteSnapshot(snapshot)
	p.txn.PutSession(session)
	for _, node := range session.Record.GetNodes() {
		p.txn.AddGarbage(node, session.SnapshotRef(id))
	}
	addEvent(p.txn, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_SNAPSHOT_DELETED, SnapshotId: id})
	return nil
}

// newestStored returns the id of the newest stored snapshot but one, if any.
func (m *Manager) newestStored(ctx context.Context, session *store.Session, except string) (string, error) {
	for token := ""; ; {
		page, next, err := m.store.ListSnapshots(ctx, session, token, 100)
		for _, snapshot := range page {
			if id := snapshot.GetSnapshot().GetId(); id != except && isStored(snapshot) {
				return id, err
			}
		}
		if token = next; token == "" || err != nil {
			return "", err
		}
	}
}
