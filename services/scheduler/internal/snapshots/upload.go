package snapshots

import (
	"cmp"
	"context"
	"errors"
	"path"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/background"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// ImageRef is where storage keeps a snapshot.
func ImageRef(ref *nodev1.SnapshotRef) *snapshotterv1.ImageRef {
	return &snapshotterv1.ImageRef{Organisation: ref.GetOrganisation(), Name: path.Join("sessions", ref.GetSessionId(), ref.GetSnapshotId())}
}

// WithKey lets a node use an organisation's data key, and so read and write its snapshots, while do runs.
func (m *Manager) WithKey(ctx context.Context, org, node string, do func() error) error {
	if !m.Fleet.Remote() {
		return do()
	}
	return m.Store.WithKeyAccess(ctx, org, node, background.LongJob, do)
}

// Upload has a snapshot's node write it to storage. It changes no record.
func (m *Manager) Upload(ctx context.Context, session *store.Session, snapshot *recordv1.Snapshot, lowPriority bool) error {
	request := &nodev1.StoreSnapshotRequest{Snapshot: session.SnapshotRef(snapshot.GetSnapshot().GetId()), Background: lowPriority}
	if id := session.GetStoredSnapshotId(); id != "" {
		request.Relatives = append(request.Relatives, session.SnapshotRef(id))
	}
	if origin := Origin(session); origin != nil {
		request.Relatives = append(request.Relatives, origin)
	}
	return m.UploadFrom(ctx, snapshot.GetNode(), request)
}

// UploadFrom has a node write any snapshot to storage, and checks that it has arrived.
func (m *Manager) UploadFrom(ctx context.Context, node string, request *nodev1.StoreSnapshotRequest) error {
	err := m.WithKey(ctx, request.GetSnapshot().GetOrganisation(), node, func() error {
		return m.Fleet.Call(ctx, node, func(client nodev1.SandboxServiceClient) error {
			_, err := client.StoreSnapshot(ctx, request)
			return err
		})
	})
	if err != nil || !m.Fleet.Remote() {
		return err
	}
	// The node may have been configured with another bucket since the session was placed on it.
	found, err := m.Storage.Has(ctx, &snapshotterv1.HasRequest{Ref: ImageRef(request.GetSnapshot())})
	if err == nil && !found.GetStored() {
		return status.Errorf(codes.NotFound, "the fleet's storage lacks what node %s has uploaded: the snapshot was deleted, or the node has other storage", node)
	}
	return err
}

// UploadAndRecord uploads a snapshot and marks it as stored. This is not an operation, so other
// calls on the session go on meanwhile.
func (m *Manager) UploadAndRecord(ctx context.Context, owner *store.Session, snapshot *recordv1.Snapshot, lowPriority bool) (*coppicev1.Snapshot, error) {
	if err := m.Upload(ctx, owner, snapshot, lowPriority); err != nil {
		return nil, err
	}
	id := snapshot.GetSnapshot().GetId()
	// Not on the caller's context: a caller that leaves must not leave the upload unrecorded.
	_, err := m.Store.UpdateSession(m.Jobs.Context(), owner.GetOrganisation(), owner.GetId(), func(txn *store.Txn, session *store.Session) (err error) {
		if snapshot, err = m.Store.Snapshot(ctx, session, id); err != nil {
			return err
		}
		if nearest, err := m.IsNearestStored(ctx, session, id); err != nil {
			return err
		} else if nearest {
			setNewestStored(session, snapshot.GetSnapshot())
		}
		if !retention.Stored(snapshot) && (!lowPriority || retention.Requested(snapshot)) {
			state.AddEvent(txn, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_SNAPSHOT_STORED, SnapshotId: id})
		}
		snapshot.Snapshot.Durability = coppicev1.Durability_DURABILITY_STORED
		txn.PutSnapshot(snapshot)
		return nil
	})
	if err == nil && !lowPriority {
		err = m.PersistRecord(ctx, owner.GetOrganisation(), owner.GetId())
	}
	return snapshot.GetSnapshot(), err
}

// setNewestStored makes a snapshot the one that the session comes back from if its node is lost.
func setNewestStored(session *store.Session, snapshot *coppicev1.Snapshot) {
	session.StoredSnapshotId = snapshot.GetId()
	if since := session.Record.GetUnstoredTime(); session.GetHeadSnapshotId() == snapshot.GetId() {
		session.Record.UnstoredTime = nil
	} else if store.TimeOrNever(since).Before(snapshot.GetCreateTime().AsTime()) {
		session.Record.UnstoredTime = snapshot.GetCreateTime()
	}
}

// Share makes a session's or a template's snapshot available to a node that will keep a copy of it.
func (m *Manager) Share(ctx context.Context, org string, snapshot *recordv1.Snapshot, node string) error {
	ownerID := snapshot.GetSnapshot().GetSessionId()
	owner, err := m.Store.UpdateSession(ctx, org, ownerID, func(_ *store.Txn, owner *store.Session) error {
		AddHolder(owner, node)
		return nil
	})
	if status.Code(err) == codes.NotFound {
		if found, err := m.Store.Templates(ctx, org, ownerID); err != nil {
			return err
		} else if template := found[ownerID]; template != nil {
			return m.Store.AddTemplateNode(ctx, template, node)
		}
	}
	if err == nil && !retention.Stored(snapshot) {
		_, err = m.UploadAndRecord(ctx, owner, snapshot, false)
	}
	return err
}

// ScheduleUpload sets the time of a session's next upload, if it has a snapshot that only its node holds.
func ScheduleUpload(session *store.Session) {
	interval := session.GetSnapshotSchedule().GetUploadInterval().AsDuration()
	if interval == 0 || session.GetHeadSnapshotId() == session.GetStoredSnapshotId() {
		session.Record.UploadTime, session.Record.UnstoredTime = nil, nil
		return
	}
	session.Record.UnstoredTime = cmp.Or(session.Record.GetUnstoredTime(), timestamppb.Now())
	if next := time.Now().Add(interval); store.TimeOrNever(session.Record.GetUploadTime()).After(next) {
		session.Record.UploadTime = timestamppb.New(next)
	}
}

// UploadDue starts the uploads of an organisation whose time has come.
func (m *Manager) UploadDue(ctx context.Context, org string) error {
	due, err := m.Store.DueSessions(ctx, org, time.Now())
	for _, session := range due {
		if session.Idle() && store.Passed(session.Record.GetUploadTime()) {
			err = errors.Join(err, m.uploadNewest(ctx, session))
		}
	}
	return err
}

func (m *Manager) uploadNewest(ctx context.Context, session *store.Session) error {
	newest, err := m.Store.Head(ctx, session)
	if err != nil {
		return err
	}
	checkpoint, err := m.Store.SnapshotIfExists(ctx, session, session.Record.GetCheckpoint().GetSnapshot().GetSnapshotId())
	if err != nil {
		return err
	}
	session.Record.UploadTime = nil
	ScheduleUpload(session)
	// A full snapshot from within the upload interval is preferred, because it has the processes too.
	if until := retention.Time(checkpoint).Add(session.GetSnapshotSchedule().GetUploadInterval().AsDuration()); until.After(time.Now()) {
		newest, session.Record.UploadTime = checkpoint, timestamppb.New(until)
	}
	written, err := m.Store.Begin(session.GetOrganisation()).TryPutSession(ctx, session)
	if written && newest != nil && !retention.Stored(newest) {
		m.uploadInBackground("the newest snapshot", session, retention.History{newest})
	}
	return err
}

// uploadInBackground uploads snapshots one at a time. One that fails is retried when the session is next due.
func (m *Manager) uploadInBackground(what string, session *store.Session, list retention.History) {
	m.Jobs.Start("store "+what+" of "+session.GetId(), background.LongJob, func(ctx context.Context) (failure error) {
		for _, snapshot := range list {
			// If storage is on the node's own full disk, the upload would need room for a second copy.
			node := m.Fleet.UnderDiskPressure()[snapshot.GetNode()]
			if !m.Fleet.HasSnapshot(snapshot) || (node.GetStoresLocally() && node.GetPressure() == nodev1.Pressure_PRESSURE_CRITICAL) {
				continue
			}
			if _, err := m.UploadAndRecord(ctx, session, snapshot, true); err != nil && status.Code(err) != codes.NotFound {
				failure = err
			}
		}
		return failure
	})
}
