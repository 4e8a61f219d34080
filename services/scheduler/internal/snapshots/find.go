package snapshots

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Available reports whether a snapshot can be read now, from storage or from the node that took it.
func (m *Manager) Available(snapshot *recordv1.Snapshot) bool {
	return retention.Stored(snapshot) || m.Fleet.HasSnapshot(snapshot)
}

// IfAvailable returns nil for a nil ref, and for a snapshot that is deleted or not available.
func (m *Manager) IfAvailable(ctx context.Context, ref *nodev1.SnapshotRef) (*recordv1.Snapshot, error) {
	if ref == nil {
		return nil, nil
	}
	snapshot, err := m.Store.SnapshotOf(ctx, ref)
	if status.Code(err) == codes.NotFound || (err == nil && !m.Available(snapshot)) {
		return nil, nil
	}
	return snapshot, err
}

// Latest returns the session's newest available snapshot, or FailedPrecondition if it has none.
func (m *Manager) Latest(ctx context.Context, session *store.Session) (*recordv1.Snapshot, error) {
	if err := m.CatchUp(ctx, session); err != nil {
		return nil, err
	}
	for _, id := range []string{session.GetHeadSnapshotId(), session.GetStoredSnapshotId()} {
		if id == "" {
			continue
		}
		snapshot, err := m.Store.Snapshot(ctx, session, id)
		if err != nil || m.Available(snapshot) {
			return snapshot, err
		}
	}
	return nil, status.Errorf(codes.FailedPrecondition, "session %s has no snapshot within reach to start from: %s", session.GetId(), session.GetStateReason())
}

// LatestOrOrigin is Latest, but falls back to the snapshot that the session was created from.
func (m *Manager) LatestOrOrigin(ctx context.Context, session *store.Session) (*recordv1.Snapshot, error) {
	snapshot, err := m.Latest(ctx, session)
	if status.Code(err) == codes.FailedPrecondition {
		if origin, _ := m.IfAvailable(ctx, Origin(session)); origin != nil {
			return origin, nil
		}
	}
	return snapshot, err
}

// Origin names the parent's or template's snapshot that a session was created from, if any.
func Origin(session *store.Session) *nodev1.SnapshotRef {
	if session.GetParentSnapshotId() == "" {
		return session.Record.GetOrigin()
	}
	return &nodev1.SnapshotRef{Organisation: session.GetOrganisation(), SessionId: session.GetParentSessionId(), SnapshotId: session.GetParentSnapshotId()}
}

// IsNearestStored reports whether the session's current state descends from a snapshot, and from
// no stored snapshot that is newer. It is false for a snapshot that a rollback has left behind.
func (m *Manager) IsNearestStored(ctx context.Context, session *store.Session, id string) (bool, error) {
	ancestor := session.GetHeadSnapshotId()
	if ancestor != id {
		history, err := m.Store.History(ctx, session)
		if err != nil {
			return false, err
		}
		for byID := ByID(history); ancestor != id && ancestor != "" && ancestor != session.GetStoredSnapshotId(); {
			ancestor = byID[ancestor].GetSnapshot().GetParentSnapshotId()
		}
	}
	return ancestor == id, nil
}

// Find returns the snapshot that best shows how a session was at some time.
func (m *Manager) Find(ctx context.Context, org string, req *coppicev1.FindSnapshotRequest) (*coppicev1.Snapshot, error) {
	session, err := m.Store.Session(ctx, org, req.GetSession())
	if err != nil {
		return nil, err
	}
	history, err := m.Store.History(ctx, session)
	if err != nil {
		return nil, err
	}
	at, kind := req.GetTime().AsTime(), "snapshot"
	if req.GetFullOnly() {
		kind = "full snapshot"
	}
	if found := headAt(history, at, req.GetFullOnly()); found != nil {
		return found.GetSnapshot(), nil
	}
	oldest := "it has none yet"
	for _, s := range history {
		if retention.Full(s) || !req.GetFullOnly() {
			oldest = "its oldest is " + Describe(s)
		}
	}
	return nil, status.Errorf(codes.NotFound, "session %s has no %s from %s or before: %s", session.GetId(), kind, at.Format(time.RFC3339), oldest)
}

// headAt returns the snapshot that the session descended from at a time. After a rollback, that
// is the rollback's target and not the newest snapshot.
func headAt(history retention.History, at time.Time, fullOnly bool) *recordv1.Snapshot {
	byID := ByID(history)
	for _, found := range history {
		if retention.Time(found).After(at) {
			continue
		}
		// A second's tolerance lets a time that was rounded up still find the state before the rollback.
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

// UnchangedHead returns the session's head if the disk has not changed since then, and otherwise nil.
func (m *Manager) UnchangedHead(ctx context.Context, session *store.Session) (*recordv1.Snapshot, error) {
	head, err := m.Store.Head(ctx, session)
	if head == nil {
		return nil, err
	}
	if current, err := m.CurrentDiskID(ctx, session); err != nil || !HasDisk(head, current) {
		return nil, err
	}
	return head, nil
}

// CurrentDiskID returns an id for the content of the session's disk. Any write changes it.
func (m *Manager) CurrentDiskID(ctx context.Context, session *store.Session) (id string, err error) {
	if !state.HasSandbox(session.GetState()) {
		head, err := m.Store.Head(ctx, session)
		return head.GetInfo().GetDiskId(), err
	}
	err = m.Fleet.Call(ctx, session.GetNode(), func(node nodev1.SandboxServiceClient) error {
		changes, err := node.GetChanges(ctx, &nodev1.GetChangesRequest{Ref: session.Sandbox()})
		id = changes.GetDiskId()
		return err
	})
	return id, err
}

// HasDisk reports whether a snapshot's disk has the content with that id.
func HasDisk(snapshot *recordv1.Snapshot, diskID string) bool {
	return diskID != "" && snapshot.GetInfo().GetDiskId() == diskID
}
