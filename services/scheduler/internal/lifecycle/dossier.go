package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"io"
	"path"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/record"
	"github.com/coppice/coppice/internal/retry"
	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const (
	ledgerCallsAtOnce = 8
	// filePatience covers a restart of the snapshotter.
	filePatience = 10 * time.Second
	maxProblems  = 100
	catchUpTime  = 2 * time.Second
)

func ledgerRef(org, sessionID string) *snapshotterv1.SessionRef {
	return &snapshotterv1.SessionRef{Organisation: org, SessionId: sessionID}
}

func imageRef(ref *nodev1.SnapshotRef) *snapshotterv1.ImageRef {
	return &snapshotterv1.ImageRef{Organisation: ref.GetOrganisation(), Name: path.Join("sessions", ref.GetSessionId(), ref.GetSnapshotId())}
}

// fileAll brings the dossiers in storage up to date.
func (m *Manager) fileAll(ctx context.Context, org string) error {
	unfiled, err := m.store.StaleBucketRecords(ctx, org)
	var group errgroup.Group
	group.SetLimit(ledgerCallsAtOnce)
	for _, id := range unfiled {
		group.Go(func() error { return m.file(ctx, org, id) })
	}
	return cmp.Or(err, group.Wait())
}

// fileNow comes before a caller is told that a snapshot is stored.
func (m *Manager) fileNow(ctx context.Context, session *store.Session) error {
	err := retry.WhileUnavailable(ctx, filePatience, func() error { return m.file(ctx, session.GetOrganisation(), session.GetId()) })
	if err != nil {
		// Not Unavailable: a repeat would be told that all is done.
		return status.Errorf(codes.Aborted, "the snapshot is stored, but the session's record is only in Redis until storage answers: %s", status.Convert(err).Message())
	}
	return nil
}

func (m *Manager) file(ctx context.Context, org, id string) error {
	return m.store.SyncBucketRecord(ctx, org, id, func() error {
		session, err := m.store.Session(ctx, org, id)
		if status.Code(err) == codes.NotFound {
			_, err = m.peers.Ledger.DeleteEntry(ctx, &snapshotterv1.DeleteEntryRequest{Session: ledgerRef(org, id)})
			return err
		}
		if err != nil || !session.Record.GetFiled() {
			return err
		}
		history, err := m.store.History(ctx, session)
		if err != nil {
			return err
		}
		data, err := record.Marshal(&recordv1.Dossier{Session: session.Record, Snapshots: keepOnly(history, retention.Stored)})
		if err == nil {
			_, err = m.peers.Ledger.PutEntry(ctx, &snapshotterv1.PutEntryRequest{Session: ledgerRef(org, id), Serial: session.Record.GetSerial(), Data: data})
		}
		return err
	})
}

// keepOnly thins a history, and has the rest descend from one another.
func keepOnly(history retention.History, keep func(*recordv1.Snapshot) bool) retention.History {
	gone := indexByID(slices.DeleteFunc(slices.Clone(history), keep))
	history = slices.DeleteFunc(history, func(s *recordv1.Snapshot) bool { return !keep(s) })
	for _, s := range history {
		s.Snapshot.ParentSnapshotId = survivor(gone, s.GetSnapshot().GetParentSnapshotId())
	}
	return history
}

// RecoverSessions gives the database the sessions that only storage has.
func (m *Manager) RecoverSessions(ctx context.Context) (*coppicev1.RecoverSessionsResponse, error) {
	orgs, err := m.store.Organisations(ctx)
	if err != nil {
		return nil, err
	}
	// Sessions that were just deleted get their tombstones first.
	if err := m.eachOrganisation(m.unlessBarred(m.fileAll))(ctx); err != nil {
		return nil, err
	}
	entries, err := m.peers.Ledger.ListEntries(ctx, &snapshotterv1.ListEntriesRequest{}, grpc.MaxCallRecvMsgSize(rpc.MaxLedgerEntry))
	result := &coppicev1.RecoverSessionsResponse{}
	for err == nil {
		var entry *snapshotterv1.ListEntriesResponse
		if entry, err = entries.Recv(); err != nil {
			break
		}
		problem := entry.GetProblem()
		if org := entry.GetSession().GetOrganisation(); problem == "" && !slices.Contains(orgs, org) {
			problem = "there is no organisation " + org
		} else if problem == "" {
			problem = status.Convert(m.recoverSession(ctx, entry, result)).Message()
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

func (m *Manager) recoverSession(ctx context.Context, entry *snapshotterv1.ListEntriesResponse, result *coppicev1.RecoverSessionsResponse) error {
	org := entry.GetSession().GetOrganisation()
	if there, err := m.store.Session(ctx, org, entry.GetSession().GetSessionId()); status.Code(err) != codes.NotFound {
		if err == nil && !there.IsKeeper() {
			result.Present++
			return m.catchUp(ctx, there)
		}
		return err
	}
	dossier := &recordv1.Dossier{}
	if err := record.Unmarshal(entry.GetData(), dossier); err != nil || len(dossier.GetSnapshots()) == 0 {
		return err
	}
	session, err := m.restoreDossier(ctx, dossier)
	if err == nil && !session.IsKeeper() {
		result.Recovered++
	}
	return err
}

// readDossier is nil if storage has none of the session.
func (m *Manager) readDossier(ctx context.Context, org, id string) (*recordv1.Dossier, error) {
	entry, err := m.peers.Ledger.GetEntry(ctx, &snapshotterv1.GetEntryRequest{Session: ledgerRef(org, id)}, grpc.MaxCallRecvMsgSize(rpc.MaxLedgerEntry))
	if len(entry.GetData()) == 0 {
		return nil, err
	}
	dossier := &recordv1.Dossier{}
	return dossier, record.Unmarshal(entry.GetData(), dossier)
}

// restoreDossier writes a session that the database lacks, as a suspended one.
func (m *Manager) restoreDossier(ctx context.Context, dossier *recordv1.Dossier) (*store.Session, error) {
	session := store.NewSession(dossier.GetSession())
	history, err := m.stillStored(ctx, session, dossier.GetSnapshots())
	if err != nil {
		return nil, err
	}
	if _, err := m.store.Session(ctx, session.GetOrganisation(), session.GetName()); err == nil {
		session.Name = ""
	}
	putToRest(session, history)
	txn := m.store.Begin(session.GetOrganisation())
	for _, snapshot := range history {
		txn.PutSnapshot(snapshot)
	}
	if session.IsKeeper() {
		m.yieldNames(ctx, txn, session)
	} else {
		addEvent(txn, session, &coppicev1.Event{
			Type: coppicev1.EventType_EVENT_TYPE_RECOVERED, SnapshotId: session.GetHeadSnapshotId(), Message: session.GetStateReason(),
			FilesLost: session.GetUnreportedLoss().GetFilesLost(),
		})
	}
	txn.PutSession(session)
	return session, txn.Commit(ctx)
}

// redoLostSuspend reports whether storage has a suspend of the session that Redis has lost.
// If so, it records that suspend again.
func (m *Manager) redoLostSuspend(ctx context.Context, session *store.Session) (bool, error) {
	dossier, err := m.readDossier(ctx, session.GetOrganisation(), session.GetId())
	filed := dossier.GetSession().GetSession()
	head := indexByID(dossier.GetSnapshots())[filed.GetHeadSnapshotId()]
	known := filed.GetGeneration() < session.GetGeneration() || (filed.GetGeneration() == session.GetGeneration() && session.GetState() == suspended)
	if err != nil || head == nil || filed.GetState() != suspended || known {
		return false, err
	}
	const reason = "Redis had lost its suspend, which was read from storage"
	r := session.Record
	r.Stranded, r.Recovery, r.Checkpoint, r.LastGeneration = false, nil, nil, max(r.GetLastGeneration(), filed.GetGeneration())
	session.Generation, session.Epoch, session.UnreportedLoss = filed.GetGeneration(), filed.GetEpoch(), filed.GetUnreportedLoss()
	session.HeadSnapshotId, session.StoredSnapshotId = filed.GetHeadSnapshotId(), filed.GetHeadSnapshotId()
	enter(session, suspended, reason, 0)
	txn := m.store.Begin(session.GetOrganisation())
	for _, snapshot := range dossier.GetSnapshots() {
		// One that is older and that Redis lacks may have been deleted.
		if snapshot == head || retention.Time(snapshot).After(session.GetUpdateTime().AsTime()) {
			noteNode(session, snapshot.GetNode())
			txn.PutSnapshot(snapshot)
		}
	}
	tidySoon(session)
	txn.PutSession(session)
	addEvent(txn, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_SUSPENDED, SnapshotId: filed.GetHeadSnapshotId(), Message: reason})
	return true, txn.Commit(ctx)
}

// catchUp brings a suspended session's record up to date if Redis has lost a whole run of
// it. An outage of storage must not keep it from the snapshot that its node has.
func (m *Manager) catchUp(ctx context.Context, session *store.Session) error {
	if session.GetState() != suspended || !idle(session) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, catchUpTime)
	defer cancel()
	redone, err := m.redoLostSuspend(ctx, session)
	if redone && err != nil {
		return status.Errorf(codes.Unavailable, "the session's record is being read from storage: repeat the request (%s)", status.Convert(err).Message())
	}
	return nil
}

// stillStored leaves out the snapshots that were removed after the dossier was filed.
func (m *Manager) stillStored(ctx context.Context, session *store.Session, history retention.History) (retention.History, error) {
	var group errgroup.Group
	group.SetLimit(ledgerCallsAtOnce)
	for _, s := range history {
		group.Go(func() error {
			found, err := m.peers.Storage.Has(ctx, &snapshotterv1.HasRequest{Ref: imageRef(session.SnapshotRef(s.GetSnapshot().GetId()))})
			if !found.GetStored() {
				s.Snapshot.Durability = coppicev1.Durability_DURABILITY_LOCAL
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	if history = keepOnly(history, retention.Stored); len(history) == 0 {
		return nil, errors.New("none of its snapshots is in storage")
	}
	return history, nil
}

// putToRest makes a session from a dossier one that was suspended at its newest snapshot.
func putToRest(session *store.Session, history retention.History) {
	from := cmp.Or(indexByID(history)[session.GetStoredSnapshotId()], history[0])
	id, reason := from.GetSnapshot().GetId(), "it was recovered from storage"
	if session.GetState() != suspended || session.GetHeadSnapshotId() != id {
		session.Epoch, reason = session.GetEpoch()+1, reason+", and lacks any work since "+describeTime(from)
		addLoss(session, &coppicev1.Loss{FilesLost: true, Message: "the session's record was lost, and it was recovered from " + describeTime(from) + ". Any work since then is lost"})
	}
	session.State, session.StateReason, session.HeadSnapshotId, session.StoredSnapshotId = suspended, reason, id, id
	r := session.Record
	r.Operation, r.Recovery, r.Checkpoint, r.ActiveTime, r.UploadTime, r.Nodes = nil, nil, nil, nil, nil, nil
	r.Stranded, r.WakeTime, r.UndoSnapshotId = false, nil, from.GetUndoSnapshotId()
	tidySoon(session)
}
