package sessions

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/rpc"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// maxSnapshots is the most that a session can have. Only requested snapshots, which are never pruned, can add up to it.
const maxSnapshots = 10_000

// Snapshot takes a snapshot of a session.
func (m *Manager) Snapshot(ctx context.Context, org string, req *coppicev1.CreateSnapshotRequest) (*coppicev1.Snapshot, error) {
	session, receipt, err := m.Runner.Change(ctx, idempotency.KeyOf(org, req), req.GetSession(), func(p *lifecycle.Plan, session *store.Session) error {
		if err := state.Check(session, state.Snapshot); err != nil {
			return err
		}
		err := checkName(req.GetName(), ids.Snapshot, func() error {
			_, err := m.Store.Snapshot(ctx, session, req.GetName())
			return err
		})
		if err != nil {
			return err
		}
		if count, err := m.Store.CountSnapshots(ctx, session); err != nil {
			return err
		} else if count >= maxSnapshots {
			return status.Errorf(codes.ResourceExhausted, "session %s has %d snapshots, which is the most: delete some", session.GetId(), count)
		}
		return p.Snapshot(session, lifecycle.Take{
			Full: req.GetKind() == coppicev1.SnapshotKind_SNAPSHOT_KIND_FULL, Cause: coppicev1.SnapshotCause_SNAPSHOT_CAUSE_REQUEST, Name: req.GetName(),
		})
	})
	if err != nil {
		return nil, err
	}
	snapshot, err := m.Store.Snapshot(ctx, session, receipt.GetSnapshotId())
	if err != nil || !req.GetWaitStored() || retention.Stored(snapshot) {
		return snapshot.GetSnapshot(), err
	}
	stored, err := m.Snapshots.UploadAndRecord(ctx, session, snapshot, false)
	return stored, rpc.Wrap(lifecycle.NotFoundAsAborted(err), "snapshot "+receipt.GetSnapshotId()+" was taken, but could not be stored")
}

// DeleteSnapshot removes a snapshot that its session does not need.
func (m *Manager) DeleteSnapshot(ctx context.Context, org string, req *coppicev1.DeleteSnapshotRequest) error {
	_, _, err := m.change(ctx, org, req, func(p *lifecycle.Plan, session *store.Session) error {
		return m.planDeleteSnapshot(ctx, p, session, req.GetSnapshot())
	})
	return err
}

func (m *Manager) planDeleteSnapshot(ctx context.Context, p *lifecycle.Plan, session *store.Session, idOrName string) error {
	snapshot, err := m.Store.Snapshot(ctx, session, idOrName)
	if err != nil {
		return err
	}
	id := snapshot.GetSnapshot().GetId()
	if (id == session.GetHeadSnapshotId() || id == session.GetStoredSnapshotId()) && !state.HasSandbox(session.GetState()) {
		return status.Errorf(codes.FailedPrecondition, "session %s needs snapshot %s in order to be restored: restore it first, or delete the session", session.GetId(), id)
	}
	history, err := m.Store.History(ctx, session)
	if err != nil {
		return err
	}
	snapshots.Remove(p.Txn, session, history, retention.History{snapshot})
	p.Txn.PutSession(session)
	state.AddEvent(p.Txn, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_SNAPSHOT_DELETED, SnapshotId: id})
	return nil
}

// SnapshotToRead finds a snapshot, and protects it from pruning for a while. An empty name means
// the session's current disk, of which a snapshot is taken if need be.
func (m *Manager) SnapshotToRead(ctx context.Context, org, idOrName, name string) (*store.Session, *recordv1.Snapshot, error) {
	session, receipt, err := m.Runner.Change(ctx, idempotency.NoKey(org), idOrName, func(p *lifecycle.Plan, session *store.Session) (err error) {
		if err := m.CheckKeyRevoked(org); err != nil {
			return err
		}
		var found *recordv1.Snapshot
		switch {
		case name != "":
			found, err = m.Store.Snapshot(ctx, session, name)
		case state.HasSandbox(session.GetState()):
			found, err = m.Snapshots.UnchangedHead(ctx, session)
		default:
			found, err = m.Snapshots.Latest(ctx, session)
		}
		switch {
		case err != nil:
			return err
		case found == nil:
			return p.Snapshot(session, lifecycle.Take{Cause: coppicev1.SnapshotCause_SNAPSHOT_CAUSE_DIFF})
		}
		useSnapshot(p, session, found)
		return nil
	})
	if err != nil {
		return nil, nil, err
	}
	found, err := m.Store.Snapshot(ctx, session, receipt.GetSnapshotId())
	return session, found, err
}

// useSnapshot makes an existing snapshot the plan's result, and protects it from pruning for a while.
func useSnapshot(p *lifecycle.Plan, session *store.Session, snapshot *recordv1.Snapshot) {
	p.Receipt.SnapshotId, snapshot.UseTime = snapshot.GetSnapshot().GetId(), timestamppb.Now()
	p.Txn.PutSnapshot(snapshot)
	p.Txn.PutSession(session)
}
