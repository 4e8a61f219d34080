package snapshots

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/record"
	"github.com/coppice/coppice/internal/retry"
	"github.com/coppice/coppice/internal/rpc"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// The bucket has a copy of the record of each template, and of each session with a stored snapshot,
// so that they survive the loss of Redis.

const (
	// parallelBucketCalls bounds the calls to the snapshotter of one pass.
	parallelBucketCalls = 8
	// persistPatience is long enough for the snapshotter to restart.
	persistPatience = 10 * time.Second
	catchUpTimeout  = 2 * time.Second
)

// SessionRef names a session to the snapshotter.
func SessionRef(org, sessionID string) *snapshotterv1.SessionRef {
	return &snapshotterv1.SessionRef{Organisation: org, SessionId: sessionID}
}

// PersistRecords updates all of an organisation's records in the bucket that are out of date.
func (m *Manager) PersistRecords(ctx context.Context, org string) error {
	outdated, err := m.Store.StaleBucketRecords(ctx, org)
	var group errgroup.Group
	group.SetLimit(parallelBucketCalls)
	for _, id := range outdated {
		group.Go(func() error { return m.persist(ctx, org, id) })
	}
	return cmp.Or(err, group.Wait())
}

// PersistRecord updates one session's or template's record in the bucket. It must succeed before a
// caller is told that a snapshot is stored.
func (m *Manager) PersistRecord(ctx context.Context, org, id string) error {
	err := retry.WhileUnavailable(ctx, persistPatience, func() error { return m.persist(ctx, org, id) })
	if err != nil {
		// Not Unavailable, because the client would repeat the request and be told that it had succeeded.
		return status.Errorf(codes.Aborted, "the snapshot is stored, but the session's record is only in Redis until storage answers: %s", status.Convert(err).Message())
	}
	return nil
}

func (m *Manager) persist(ctx context.Context, org, id string) error {
	return m.Store.SyncBucketRecord(ctx, org, id, func() error {
		current, serial, err := m.currentRecord(ctx, org, id)
		if status.Code(err) == codes.NotFound {
			_, err = m.BucketRecords.DeleteRecord(ctx, &snapshotterv1.DeleteRecordRequest{Session: SessionRef(org, id)})
			return err
		}
		if current == nil || err != nil {
			return err
		}
		data, err := record.Marshal(current)
		if err == nil {
			_, err = m.BucketRecords.PutRecord(ctx, &snapshotterv1.PutRecordRequest{Session: SessionRef(org, id), Serial: serial, Data: data})
		}
		return err
	})
}

// currentRecord returns what the bucket should have for a session or a template. That is nil for a
// session with nothing stored, and NotFound if the id is neither's.
func (m *Manager) currentRecord(ctx context.Context, org, id string) (_ *recordv1.BucketRecord, serial uint64, _ error) {
	session, err := m.Store.Session(ctx, org, id)
	if status.Code(err) == codes.NotFound {
		template, err := m.Store.TemplateByID(ctx, org, id)
		if err != nil {
			return nil, 0, err
		}
		return &recordv1.BucketRecord{Template: template.OrganisationTemplate}, template.GetSerial(), nil
	}
	if err != nil || !session.Record.GetInBucket() {
		return nil, 0, err
	}
	history, err := m.Store.History(ctx, session)
	return &recordv1.BucketRecord{Session: session.Record, Snapshots: onlyStored(history)}, session.Record.GetSerial(), err
}

// onlyStored drops a history's local snapshots, and links each of the rest to its nearest stored ancestor.
func onlyStored(history retention.History) retention.History {
	local := ByID(slices.DeleteFunc(slices.Clone(history), retention.Stored))
	history = slices.DeleteFunc(history, func(s *recordv1.Snapshot) bool { return !retention.Stored(s) })
	for _, s := range history {
		s.Snapshot.ParentSnapshotId = nearestRemaining(local, s.GetSnapshot().GetParentSnapshotId())
	}
	return history
}

// ReadRecord returns the bucket's record of a session, or nil if it has none.
func (m *Manager) ReadRecord(ctx context.Context, org, id string) (*recordv1.BucketRecord, error) {
	entry, err := m.BucketRecords.GetRecord(ctx, &snapshotterv1.GetRecordRequest{Session: SessionRef(org, id)}, grpc.MaxCallRecvMsgSize(rpc.MaxBucketRecord))
	if len(entry.GetData()) == 0 {
		return nil, err
	}
	saved := &recordv1.BucketRecord{}
	return saved, record.Unmarshal(entry.GetData(), saved)
}

// StillStored drops the snapshots of a bucket record that have been deleted since the record was written.
func (m *Manager) StillStored(ctx context.Context, session *store.Session, history retention.History) (retention.History, error) {
	var group errgroup.Group
	group.SetLimit(parallelBucketCalls)
	for _, s := range history {
		group.Go(func() error {
			found, err := m.Storage.Has(ctx, &snapshotterv1.HasRequest{Ref: ImageRef(session.SnapshotRef(s.GetSnapshot().GetId()))})
			if !found.GetStored() {
				s.Snapshot.Durability = coppicev1.Durability_DURABILITY_LOCAL
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	if history = onlyStored(history); len(history) == 0 {
		return nil, errors.New("none of its snapshots is in storage")
	}
	return history, nil
}

// RedoLostSuspend looks in the bucket for a suspend that Redis has lost. If there is one, it
// writes that suspend to Redis again and returns true.
func (m *Manager) RedoLostSuspend(ctx context.Context, session *store.Session) (bool, error) {
	saved, err := m.ReadRecord(ctx, session.GetOrganisation(), session.GetId())
	was := saved.GetSession().GetSession()
	head := ByID(saved.GetSnapshots())[was.GetHeadSnapshotId()]
	known := was.GetGeneration() < session.GetGeneration() || (was.GetGeneration() == session.GetGeneration() && session.GetState() == state.Suspended)
	if err != nil || head == nil || was.GetState() != state.Suspended || known {
		return false, err
	}
	next := state.Status{State: state.Suspended, Pause: state.ByLostRecords, Reason: "Redis had lost its suspend, which was read from storage"}
	if current := state.Of(session); current.WakesForStreams() {
		next.Pause = state.ByIdleness
	}
	if err := state.Transition(session, state.RecordRestored, next); err != nil {
		return false, err
	}
	session.Record.Checkpoint, session.Record.LastGeneration = nil, max(session.Record.GetLastGeneration(), was.GetGeneration())
	session.Generation, session.Epoch, session.UnreportedLoss = was.GetGeneration(), was.GetEpoch(), was.GetUnreportedLoss()
	session.HeadSnapshotId, session.StoredSnapshotId = was.GetHeadSnapshotId(), was.GetHeadSnapshotId()
	txn := m.Store.Begin(session.GetOrganisation())
	for _, snapshot := range saved.GetSnapshots() {
		// If Redis lacks a snapshot from before its last write, that snapshot may have been deleted.
		if snapshot == head || retention.Time(snapshot).After(session.GetUpdateTime().AsTime()) {
			AddHolder(session, snapshot.GetNode())
			txn.PutSnapshot(snapshot)
		}
	}
	SchedulePrune(session)
	txn.PutSession(session)
	state.AddEvent(txn, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_SUSPENDED, SnapshotId: was.GetHeadSnapshotId(), Message: next.Reason})
	return true, txn.Commit(ctx)
}

// CatchUp updates a suspended session from the bucket, in case Redis has lost a restore and the
// suspend after it. If storage does not answer, the session can still use its node's snapshot.
func (m *Manager) CatchUp(ctx context.Context, session *store.Session) error {
	if session.GetState() != state.Suspended || !session.Idle() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, catchUpTimeout)
	defer cancel()
	redone, err := m.RedoLostSuspend(ctx, session)
	if redone && err != nil {
		return status.Errorf(codes.Unavailable, "the session's record is being read from storage: repeat the request (%s)", status.Convert(err).Message())
	}
	return nil
}
