package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// uploadSoon notes that a session may have work that only its node has.
func uploadSoon(session *store.Session) {
	interval := session.GetSnapshotSchedule().GetUploadInterval().AsDuration()
	if interval == 0 || session.GetHeadSnapshotId() == session.GetStoredSnapshotId() {
		session.Record.UploadTime, session.Record.UnstoredTime = nil, nil
		return
	}
	session.Record.UnstoredTime = cmp.Or(session.Record.GetUnstoredTime(), timestamppb.Now())
	if soon := time.Now().Add(interval); store.TimeOrNever(session.Record.GetUploadTime()).After(soon) {
		session.Record.UploadTime = timestamppb.New(soon)
	}
}

// noteStored makes a snapshot the one to come back to. What is not stored now is newer.
func noteStored(session *store.Session, snapshot *coppicev1.Snapshot) {
	session.StoredSnapshotId = snapshot.GetId()
	if since := session.Record.GetUnstoredTime(); session.GetHeadSnapshotId() == snapshot.GetId() {
		session.Record.UnstoredTime = nil
	} else if store.TimeOrNever(since).Before(snapshot.GetCreateTime().AsTime()) {
		session.Record.UnstoredTime = snapshot.GetCreateTime()
	}
}

// uploadDue stores a new snapshot of each session whose turn it is.
func (m *Manager) uploadDue(ctx context.Context, org string) error {
	sessions, err := m.due(ctx, org, time.Now())
	for _, session := range sessions {
		if idle(session) && passed(session.Record.GetUploadTime()) {
			err = errors.Join(err, m.uploadNewest(ctx, session))
		}
	}
	return err
}

func (m *Manager) uploadNewest(ctx context.Context, session *store.Session) error {
	newest, err := m.snapshotIfAny(ctx, session, session.GetHeadSnapshotId())
	if err != nil {
		return err
	}
	checkpoint, err := m.snapshotIfAny(ctx, session, session.Record.GetCheckpoint().GetSnapshot().GetSnapshotId())
	if err != nil {
		return err
	}
	session.Record.UploadTime = nil
	uploadSoon(session)
	// While it is within the interval, the checkpoint is worth more: it has the processes too.
	if until := retention.Time(checkpoint).Add(session.GetSnapshotSchedule().GetUploadInterval().AsDuration()); until.After(time.Now()) {
		newest, session.Record.UploadTime = checkpoint, timestamppb.New(until)
	}
	txn := m.store.Begin(session.GetOrganisation())
	txn.PutSession(session)
	if err := txn.Commit(ctx); errors.Is(err, store.ErrConflict) {
		return nil
	} else if err != nil {
		return err
	}
	if newest != nil && !retention.Stored(newest) {
		m.storeInBackground("the newest snapshot", session, retention.History{newest})
	}
	return nil
}

// storeInBackground uploads snapshots one by one. What fails is due again at the next turn.
func (m *Manager) storeInBackground(what string, session *store.Session, snapshots retention.History) {
	m.chore("store "+what+" of "+session.GetId(), stepsTimeout, func(ctx context.Context) (failures error) {
		for _, snapshot := range snapshots {
			// On a full disk a second copy would come before the first could go.
			node := m.fleet.UnderDiskPressure()[snapshot.GetNode()]
			if !m.fleet.HasSnapshot(snapshot) || (node.GetStoresLocally() && node.GetPressure() == nodev1.Pressure_PRESSURE_CRITICAL) {
				continue
			}
			if _, err := m.storeSnapshot(ctx, session, snapshot, true); err != nil && status.Code(err) != codes.NotFound {
				failures = err
			}
		}
		return failures
	})
}
