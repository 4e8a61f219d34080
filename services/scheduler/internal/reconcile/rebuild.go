package reconcile

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/record"
	"github.com/coppice/coppice/internal/rpc"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/perorg"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// maxProblems bounds the response of RecoverSessions.
const maxProblems = 100

// RecoverSessions restores to Redis the sessions and templates that only the bucket has, as after
// the loss of the database. Its result counts only the sessions.
func (r *Reconciler) RecoverSessions(ctx context.Context) (*coppicev1.RecoverSessionsResponse, error) {
	orgs, err := r.Store.Organisations(ctx)
	if err != nil {
		return nil, err
	}
	// The bucket must first learn of recent deletes, or those sessions would come back.
	err = perorg.Each(orgs, func(org string) error {
		if r.CheckKeyRevoked(org) != nil {
			return nil //nolint:nilerr // Its records cannot be written, which must not stop the others' recovery.
		}
		return r.Snapshots.PersistRecords(ctx, org)
	})
	if err != nil {
		return nil, err
	}
	entries, err := r.Snapshots.BucketRecords.ListRecords(ctx, &snapshotterv1.ListRecordsRequest{}, grpc.MaxCallRecvMsgSize(rpc.MaxBucketRecord))
	result := &coppicev1.RecoverSessionsResponse{}
	for err == nil {
		var entry *snapshotterv1.ListRecordsResponse
		if entry, err = entries.Recv(); err != nil {
			break
		}
		problem := entry.GetProblem()
		if org := entry.GetSession().GetOrganisation(); problem == "" && !slices.Contains(orgs, org) {
			problem = "there is no organisation " + org
		} else if problem == "" {
			problem = status.Convert(r.recoverEntry(ctx, entry, result)).Message()
		}
		if problem != "" && len(result.GetProblems()) < maxProblems {
			result.Problems = append(result.Problems, entry.GetSession().GetSessionId()+": "+problem)
		}
	}
	if !errors.Is(err, io.EOF) {
		return nil, err
	}
	return result, nil
}

func (r *Reconciler) recoverEntry(ctx context.Context, entry *snapshotterv1.ListRecordsResponse, result *coppicev1.RecoverSessionsResponse) error {
	org := entry.GetSession().GetOrganisation()
	if present, err := r.Store.Session(ctx, org, entry.GetSession().GetSessionId()); status.Code(err) != codes.NotFound {
		if err == nil {
			result.Present++
			return r.Snapshots.CatchUp(ctx, present)
		}
		return err
	}
	saved := &recordv1.BucketRecord{}
	if err := record.Unmarshal(entry.GetData(), saved); err != nil {
		return err
	}
	if template := store.TemplateInBucketRecord(saved); template != nil {
		return r.Templates.Recover(ctx, template)
	}
	if len(saved.GetSnapshots()) == 0 {
		return nil
	}
	_, err := r.restoreRecord(ctx, saved)
	if err == nil {
		result.Recovered++
	}
	return err
}

// restoreRecord writes a session from the bucket to Redis, as suspended at its newest stored snapshot.
func (r *Reconciler) restoreRecord(ctx context.Context, saved *recordv1.BucketRecord) (*store.Session, error) {
	session := store.NewSession(saved.GetSession())
	history, err := r.Snapshots.StillStored(ctx, session, saved.GetSnapshots())
	if err != nil {
		return nil, err
	}
	if _, err := r.Store.Session(ctx, session.GetOrganisation(), session.GetName()); err == nil {
		session.Name = ""
	}
	if err := markSuspendedAt(session, cmp.Or(snapshots.ByID(history)[session.GetStoredSnapshotId()], history[0])); err != nil {
		return nil, err
	}
	txn := r.Store.Begin(session.GetOrganisation())
	for _, snapshot := range history {
		txn.PutSnapshot(snapshot)
	}
	state.AddEvent(txn, session, &coppicev1.Event{
		Type: coppicev1.EventType_EVENT_TYPE_RECOVERED, SnapshotId: session.GetHeadSnapshotId(), Message: session.GetStateReason(),
		FilesLost: session.GetUnreportedLoss().GetFilesLost(),
	})
	txn.PutSession(session)
	return session, txn.Commit(ctx)
}

func markSuspendedAt(session *store.Session, snapshot *recordv1.Snapshot) error {
	id, next := snapshot.GetSnapshot().GetId(), state.Status{State: state.Suspended, Pause: state.ByLostRecords, Reason: "it was recovered from storage"}
	if before := state.Of(session); before.WakesForStreams() {
		next.Pause = before.Pause
	}
	if session.GetState() != state.Suspended || session.GetHeadSnapshotId() != id {
		session.Epoch++
		next.Reason += ", and lacks any work since " + snapshots.Describe(snapshot)
		state.AddLoss(session, &coppicev1.Loss{
			FilesLost: true, Message: "the session's record was lost, and it was recovered from " + snapshots.Describe(snapshot) + ". Any work since then is lost",
		})
	}
	session.HeadSnapshotId, session.StoredSnapshotId = id, id
	stored := session.Record
	stored.Checkpoint, stored.UploadTime, stored.Nodes, stored.UndoSnapshotId = nil, nil, nil, snapshot.GetUndoSnapshotId()
	snapshots.SchedulePrune(session)
	state.End(session)
	return state.Transition(session, state.RecordRestored, next)
}
