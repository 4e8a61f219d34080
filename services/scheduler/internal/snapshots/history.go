// Package snapshots keeps the sessions' histories. It records and finds snapshots, uploads them,
// prunes old ones, and keeps a copy of each session's record in the bucket.
package snapshots

import (
	"context"
	"fmt"
	"slices"
	"time"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/background"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Manager works on the snapshots of all sessions.
type Manager struct {
	Store         *store.Store
	Fleet         *fleet.Fleet
	Jobs          *background.Jobs
	Storage       snapshotterv1.SnapshotterServiceClient
	BucketRecords snapshotterv1.BucketRecordServiceClient
}

// NewRecord completes a snapshot with what its node says of it, and returns its record.
func NewRecord(node string, info *nodev1.SnapshotInfo, snapshot *coppicev1.Snapshot) *recordv1.Snapshot {
	snapshot.Kind = coppicev1.SnapshotKind_SNAPSHOT_KIND_DISK
	if len(info.GetCompatibility()) > 0 {
		snapshot.Kind = coppicev1.SnapshotKind_SNAPSHOT_KIND_FULL
	}
	snapshot.CreateTime, snapshot.Pause, snapshot.RuntimeDigest = info.GetTime(), info.GetPause(), info.GetRuntimeDigest()
	snapshot.Durability = coppicev1.Durability_DURABILITY_LOCAL
	return &recordv1.Snapshot{Snapshot: snapshot, Node: node, Info: info}
}

// Add makes a snapshot that was just taken the head of the session's history. The caller must
// write the session in the same transaction.
func (m *Manager) Add(ctx context.Context, txn *store.Txn, session *store.Session, taken *recordv1.Snapshot) error {
	head, err := m.Store.Head(ctx, session)
	if err != nil {
		return err
	}
	state.StampClock(taken, session)
	setHead(txn, session, head, taken)
	return nil
}

// setHead appends a snapshot to the history, after the current head, which may be nil.
func setHead(txn *store.Txn, session *store.Session, head, taken *recordv1.Snapshot) {
	// A snapshot's age counts from when the session next changed, which matters only after a long gap.
	const longGap = time.Minute
	snapshot := taken.GetSnapshot()
	if head != nil && retention.Time(taken).Sub(retention.Time(head)) > longGap {
		head.LeaveTime = snapshot.GetCreateTime()
		txn.PutSnapshot(head)
	}

	snapshot.ParentSnapshotId = session.GetHeadSnapshotId()
	session.HeadSnapshotId, taken.UndoSnapshotId = snapshot.GetId(), session.Record.GetUndoSnapshotId()
	if retention.Stored(taken) {
		session.StoredSnapshotId = snapshot.GetId()
	}
	if retention.Full(taken) {
		session.Record.Checkpoint = &recordv1.Checkpoint{Snapshot: session.SnapshotRef(snapshot.GetId())}
	}
	switch snapshot.GetCause() {
	case coppicev1.SnapshotCause_SNAPSHOT_CAUSE_COMMAND:
		session.Record.UndoSnapshotId = snapshot.GetId()
	case coppicev1.SnapshotCause_SNAPSHOT_CAUSE_FORK, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_DIFF:
		taken.UseTime = snapshot.GetCreateTime()
	default:
	}
	// A successful disk snapshot does not show that the memory can be saved.
	if retention.Full(taken) || !session.Record.GetFullSnapshotsFail() {
		ClearProblem(session)
	}
	SchedulePrune(session)
	ScheduleUpload(session)
	txn.PutSnapshot(taken)
}

// AddDetached records the last disk of an earlier sandbox, which the session's current state does not descend from.
func AddDetached(txn *store.Txn, session *store.Session, snapshot *recordv1.Snapshot) {
	id := snapshot.GetSnapshot().GetId()
	snapshot.Detour = &recordv1.Detour{Time: snapshot.GetSnapshot().GetCreateTime(), SnapshotId: session.GetHeadSnapshotId()}
	AddHolder(session, snapshot.GetNode())
	SchedulePrune(session)
	txn.PutSnapshot(snapshot)
	state.AddEvent(txn, session, &coppicev1.Event{
		Type: coppicev1.EventType_EVENT_TYPE_SNAPSHOT_CREATED, SnapshotId: id,
		Message: fmt.Sprintf("node %s still had the disk of an earlier sandbox, so the files that it held last are in snapshot %s", snapshot.GetNode(), id),
	})
}

// AddHolder must be written before a node can get any of a session's snapshots, so that a delete
// removes them from that node whatever fails in between.
func AddHolder(session *store.Session, node string) {
	if !slices.Contains(session.Record.GetNodes(), node) {
		session.Record.Nodes = append(session.Record.Nodes, node)
	}
}

// RecordProblem shows on a session that its automatic snapshots fail. They are retried every few
// seconds, so only the first failure becomes an event.
func RecordProblem(txn *store.Txn, session *store.Session, full bool, failure string) {
	if session.GetSnapshotProblem() == "" {
		state.AddEvent(txn, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_STEP_FAILED, Message: failure})
	}
	kind := "disk"
	if full {
		kind = "full"
	}
	session.SnapshotProblem, session.Record.FullSnapshotsFail = kind+" snapshots fail: "+failure, full
}

// ClearProblem reverses RecordProblem.
func ClearProblem(session *store.Session) {
	session.SnapshotProblem, session.Record.FullSnapshotsFail = "", false
}

// Remove deletes snapshots from a history and returns the rest. Whatever pointed at one of them then
// points at its nearest ancestor. The caller must write the session in the same transaction.
func Remove(txn *store.Txn, session *store.Session, history, unwanted retention.History) retention.History {
	removed := ByID(unwanted)
	for id, snapshot := range removed {
		txn.DeleteSnapshot(snapshot)
		holders := []string{snapshot.GetNode()}
		if retention.Stored(snapshot) {
			holders = append([]string{store.InStorage}, session.Record.GetNodes()...)
		}
		for _, holder := range holders {
			txn.AddGarbage(holder, session.SnapshotRef(id))
		}
	}

	history = slices.DeleteFunc(history, func(s *recordv1.Snapshot) bool { return removed[s.GetSnapshot().GetId()] != nil })
	for _, s := range history {
		if parent, detour := s.GetSnapshot().GetParentSnapshotId(), s.GetDetour().GetSnapshotId(); removed[parent] != nil || removed[detour] != nil {
			if s.Snapshot.ParentSnapshotId = nearestRemaining(removed, parent); detour != "" {
				s.Detour.SnapshotId = nearestRemaining(removed, detour)
			}
			txn.PutSnapshot(s)
		}
	}
	session.HeadSnapshotId = nearestRemaining(removed, session.GetHeadSnapshotId())
	if removed[session.GetStoredSnapshotId()] != nil {
		session.StoredSnapshotId = ""
		if i := slices.IndexFunc(history, retention.Stored); i >= 0 {
			session.StoredSnapshotId = history[i].GetSnapshot().GetId()
		}
	}
	return history
}

// RemoveAll queues everything that nodes and storage hold of a deleted session for removal.
func RemoveAll(txn *store.Txn, session *store.Session) {
	for _, node := range session.Record.GetNodes() {
		txn.AddGarbage(node, session.SnapshotRef(""))
	}
	if session.Record.GetInBucket() {
		txn.AddGarbage(store.InStorage, session.SnapshotRef(""))
		txn.MarkBucketRecordStale(session.GetId())
	}
}

// nearestRemaining returns id, or if that snapshot was removed, the id of its nearest remaining ancestor.
func nearestRemaining(removed map[string]*recordv1.Snapshot, id string) string {
	for removed[id] != nil {
		id = removed[id].GetSnapshot().GetParentSnapshotId()
	}
	return id
}

// ByID indexes a history.
func ByID(history retention.History) map[string]*recordv1.Snapshot {
	byID := map[string]*recordv1.Snapshot{}
	for _, s := range history {
		byID[s.GetSnapshot().GetId()] = s
	}
	return byID
}

// Describe names a snapshot and its time, for a message.
func Describe(snapshot *recordv1.Snapshot) string {
	return fmt.Sprintf("snapshot %s of %s", snapshot.GetSnapshot().GetId(), retention.Time(snapshot).Format(time.RFC3339))
}
