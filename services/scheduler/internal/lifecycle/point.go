package lifecycle

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Point finds a snapshot to read, and shields it from thinning for a while. An
// empty name stands for the session's disk as it is now.
func (m *Manager) Point(ctx context.Context, org, idOrName, snapshot string) (*store.Session, *recordv1.Snapshot, error) {
	session, receipt, err := m.change(ctx, request{org: org}, idOrName, func(p *plan, session *store.Session) (err error) {
		if err := m.barred(org); err != nil {
			return err
		}
		var point *recordv1.Snapshot
		switch {
		case snapshot != "":
			point, err = m.store.Snapshot(ctx, session, snapshot)
		case hasSandbox(session.GetState()):
			point, err = m.unchangedHead(ctx, session)
		default:
			point, err = m.latest(ctx, session)
		}
		if err == nil && point == nil {
			p.begin(session, &recordv1.Operation{Kind: opSnapshot, Take: p.planTake(session, false, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_DIFF)})
		} else if err == nil {
			p.use(session, point)
		}
		return err
	})
	if err != nil {
		return nil, nil, err
	}
	point, err := m.store.Snapshot(ctx, session, receipt.GetSnapshotId())
	return session, point, err
}

// use makes a snapshot the plan's result, and shields it from thinning.
func (p *plan) use(session *store.Session, snapshot *recordv1.Snapshot) {
	p.receipt.SnapshotId, snapshot.UseTime = snapshot.GetSnapshot().GetId(), timestamppb.Now()
	p.txn.PutSnapshot(snapshot)
	p.txn.PutSession(session)
}

// Find returns the snapshot that is nearest to how a session was at some time.
func (m *Manager) Find(ctx context.Context, org string, req *coppicev1.FindSnapshotRequest) (*coppicev1.Snapshot, error) {
	session, err := m.store.Session(ctx, org, req.GetSession())
	if err != nil {
		return nil, err
	}
	history, err := m.store.History(ctx, session)
	if err != nil {
		return nil, err
	}
	at, kind := req.GetTime().AsTime(), "snapshot"
	if req.GetFullOnly() {
		kind = "full snapshot"
	}
	if found := nearest(history, at, req.GetFullOnly()); found != nil {
		return found.GetSnapshot(), nil
	}
	oldest := "it has none yet"
	for _, s := range history {
		if retention.Full(s) || !req.GetFullOnly() {
			oldest = "its oldest is " + describeTime(s)
		}
	}
	return nil, status.Errorf(codes.NotFound, "session %s has no %s from %s or before: %s", session.GetId(), kind, at.Format(time.RFC3339), oldest)
}

// nearest goes by what the session descended from at that time, which after a
// rollback is not its newest snapshot.
func nearest(history retention.History, at time.Time, fullOnly bool) *recordv1.Snapshot {
	byID := indexByID(history)
	for _, found := range history {
		if retention.Time(found).After(at) {
			continue
		}
		// The second lets a time that was rounded up still find what was left behind.
		if detour := found.GetDetour(); at.Sub(detour.GetTime().AsTime()) > time.Second && byID[detour.GetSnapshotId()] != nil {
			found = byID[detour.GetSnapshotId()]
		}
		for found != nil && fullOnly && !retention.Full(found) {
			found = byID[found.GetSnapshot().GetParentSnapshotId()]
		}
		return found
	}
	return nil
}

func indexByID(history retention.History) map[string]*recordv1.Snapshot {
	byID := map[string]*recordv1.Snapshot{}
	for _, s := range history {
		byID[s.GetSnapshot().GetId()] = s
	}
	return byID
}

// unchangedHead returns the session's head if that has the present disk, or else nil.
func (m *Manager) unchangedHead(ctx context.Context, session *store.Session) (*recordv1.Snapshot, error) {
	head, err := m.snapshotIfAny(ctx, session, session.GetHeadSnapshotId())
	if head == nil {
		return nil, err
	}
	if present, err := m.presentDisk(ctx, session); err != nil || !sameDisk(head, present) {
		return nil, err
	}
	return head, nil
}

// presentDisk returns the id of the session's disk as it is now.
func (m *Manager) presentDisk(ctx context.Context, session *store.Session) (id string, err error) {
	if !hasSandbox(session.GetState()) {
		head, err := m.snapshotIfAny(ctx, session, session.GetHeadSnapshotId())
		return head.GetInfo().GetDiskId(), err
	}
	err = m.fleet.Call(ctx, session.GetNode(), func(node nodev1.SandboxServiceClient) error {
		changes, err := node.GetChanges(ctx, &nodev1.GetChangesRequest{Ref: session.Sandbox()})
		id = changes.GetDiskId()
		return err
	})
	return id, err
}

func sameDisk(snapshot *recordv1.Snapshot, diskID string) bool {
	return diskID != "" && snapshot.GetInfo().GetDiskId() == diskID
}

// snapshotIfAny is nil for an empty id, and for a snapshot that is gone.
func (m *Manager) snapshotIfAny(ctx context.Context, session *store.Session, id string) (*recordv1.Snapshot, error) {
	if id == "" {
		return nil, nil
	}
	snapshot, err := m.store.Snapshot(ctx, session, id)
	if status.Code(err) == codes.NotFound {
		return nil, nil
	}
	return snapshot, err
}
