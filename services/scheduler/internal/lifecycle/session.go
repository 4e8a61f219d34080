package lifecycle

import (
	"cmp"
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Pause freezes a session.
func (m *Manager) Pause(ctx context.Context, org string, req *coppicev1.PauseSessionRequest) (*coppicev1.Session, error) {
	return public(m.move(ctx, newRequest(org, req), req.GetSession(), opPause, false))
}

// Resume thaws a session.
func (m *Manager) Resume(ctx context.Context, org string, req *coppicev1.ResumeSessionRequest) (*coppicev1.Session, error) {
	return public(m.move(ctx, newRequest(org, req), req.GetSession(), opResume, false))
}

// Suspend stores a session and gives up its sandbox.
func (m *Manager) Suspend(ctx context.Context, org string, req *coppicev1.SuspendSessionRequest) (*coppicev1.Session, error) {
	if req.GetForShutdown() {
		defer m.shutdowns.begin(org)()
	}
	session, _, err := m.change(ctx, newRequest(org, req), req.GetSession(), func(p *plan, session *store.Session) error {
		return m.planSuspend(ctx, p, session, req)
	})
	return public(session, err)
}

func (m *Manager) planSuspend(ctx context.Context, p *plan, session *store.Session, req *coppicev1.SuspendSessionRequest) error {
	if req.GetForShutdown() && session.GetState() == suspended {
		return nil
	}
	err := m.planMove(ctx, p, session, opSuspend, req.GetDiskOnly())
	if op := session.Record.GetOperation(); op != nil {
		op.DiskFallback = req.GetDiskFallback()
		// A session that a caller has paused sleeps on after the restart.
		op.ForShutdown = req.GetForShutdown() && !session.Record.GetPausedByCaller()
		op.WakeAfterRestart = op.GetForShutdown() && op.GetFrom() == running && m.hasPendingWork(ctx, session)
	}
	return err
}

// Restore runs a suspended or failed session again.
func (m *Manager) Restore(ctx context.Context, org string, req *coppicev1.RestoreSessionRequest) (*coppicev1.Session, error) {
	return public(m.move(ctx, newRequest(org, req), req.GetSession(), opRestore, req.GetDiskOnly()))
}

// move takes a session to the state that an operation ends in, unless it is there.
func (m *Manager) move(ctx context.Context, req request, idOrName string, kind recordv1.OperationKind, diskOnly bool) (*store.Session, error) {
	session, _, err := m.change(ctx, req, idOrName, func(p *plan, session *store.Session) error {
		return m.planMove(ctx, p, session, kind, diskOnly)
	})
	return session, err
}

func (m *Manager) planMove(ctx context.Context, p *plan, session *store.Session, kind recordv1.OperationKind, diskOnly bool) error {
	if kind == opRestore && diskOnly && hasSandbox(session.GetState()) {
		return status.Errorf(codes.FailedPrecondition, "session %s has a sandbox, so there is nothing to boot: suspend it first", session.GetId())
	}
	if session.GetState() == machine[kind].to {
		p.confirmSleep(session)
		return nil
	}
	if err := machine[kind].allows(session); err != nil {
		return err
	}
	if err := m.barred(session.GetOrganisation()); err != nil && machine[kind].to == running {
		return err
	}
	op := &recordv1.Operation{Kind: kind}
	if kind == opSuspend {
		op.Take = p.planTake(session, !diskOnly, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_SUSPEND)
	}
	if kind == opRestore {
		from, err := m.lastResort(ctx, session)
		if err != nil {
			return err
		}
		if op.Start, err = m.planStart(session, session.GetSize(), from, diskOnly); err != nil {
			return err
		}
		if op.Loss, err = m.lossIfFailed(ctx, session, from, op.GetStart().GetDiskOnly()); err != nil {
			return err
		}
	}
	p.begin(session, op)
	return nil
}

// confirmSleep makes a caller's own a pause or a suspend that Coppice had made unasked.
// The session then stays asleep under open streams, and a pause outlasts a crash.
func (p *plan) confirmSleep(session *store.Session) {
	r, event := session.Record, &coppicev1.Event{}
	switch {
	case session.GetState() == paused && !r.GetPausedByCaller():
		enter(session, paused, "", 0)
		r.PausedByCaller, event.Type = true, coppicev1.EventType_EVENT_TYPE_PAUSED
	case session.GetState() == suspended && r.GetDozing():
		session.StateReason, event.Type = "", coppicev1.EventType_EVENT_TYPE_SUSPENDED
	default:
		return
	}
	r.Dozing, r.WakeTime, session.SuspendedForShutdown = false, nil, false
	p.txn.PutSession(session)
	addEvent(p.txn, session, event)
}

// latest returns the newest snapshot of the session's history that can be reached.
func (m *Manager) latest(ctx context.Context, session *store.Session) (*recordv1.Snapshot, error) {
	if err := m.catchUp(ctx, session); err != nil {
		return nil, err
	}
	for _, id := range []string{session.GetHeadSnapshotId(), session.GetStoredSnapshotId()} {
		if id == "" {
			continue
		}
		snapshot, err := m.store.Snapshot(ctx, session, id)
		if err != nil || m.withinReach(snapshot) {
			return snapshot, err
		}
	}
	return nil, status.Errorf(codes.FailedPrecondition, "session %s has no snapshot within reach to start from: %s", session.GetId(), session.GetStateReason())
}

// lastResort is latest, or for a session with none the snapshot that it began as.
func (m *Manager) lastResort(ctx context.Context, session *store.Session) (*recordv1.Snapshot, error) {
	snapshot, err := m.latest(ctx, session)
	if status.Code(err) == codes.FailedPrecondition && originOf(session) != nil {
		origin, _ := m.store.SnapshotOf(ctx, originOf(session))
		if origin != nil && m.withinReach(origin) {
			return origin, nil
		}
	}
	return snapshot, err
}

// originOf is the parent's or the template's snapshot that a session began as, if any.
func originOf(session *store.Session) *nodev1.SnapshotRef {
	if session.GetParentSnapshotId() == "" {
		return session.Record.GetOrigin()
	}
	return &nodev1.SnapshotRef{Organisation: session.GetOrganisation(), SessionId: session.GetParentSessionId(), SnapshotId: session.GetParentSnapshotId()}
}

func (m *Manager) withinReach(snapshot *recordv1.Snapshot) bool {
	return retention.Stored(snapshot) || m.fleet.HasSnapshot(snapshot)
}

// Rollback takes a session back to one of its snapshots.
func (m *Manager) Rollback(ctx context.Context, org string, req *coppicev1.RollbackSessionRequest) (*coppicev1.RollbackSessionResponse, error) {
	session, receipt, err := m.change(ctx, newRequest(org, req), req.GetSession(), func(p *plan, session *store.Session) error {
		target, err := m.store.Snapshot(ctx, session, req.GetSnapshot())
		if err != nil {
			return err
		}
		return m.planRollback(p, session, target, req.GetDiskOnly())
	})
	if err != nil {
		return nil, err
	}
	return &coppicev1.RollbackSessionResponse{
		Session:            session.Session,
		UndoSnapshotId:     receipt.GetSnapshotId(),
		ProcessesRestarted: receipt.GetProcessesRestarted(),
	}, nil
}

func (m *Manager) planRollback(p *plan, session *store.Session, target *recordv1.Snapshot, diskOnly bool) (err error) {
	if err := machine[opRollback].allows(session); err != nil {
		return err
	}
	op := &recordv1.Operation{Kind: opRollback}
	if op.Start, err = m.planStart(session, session.GetSize(), target, diskOnly); err != nil {
		return err
	}
	// Without a sandbox, what is left behind is a snapshot already.
	p.receipt.SnapshotId, p.receipt.ProcessesRestarted = session.GetHeadSnapshotId(), op.GetStart().GetDiskOnly()
	if hasSandbox(session.GetState()) {
		op.Take = p.planTake(session, true, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_ROLLBACK)
	}
	p.begin(session, op)
	return nil
}

// Delete removes a session, whatever is being done to it.
func (m *Manager) Delete(ctx context.Context, org string, req *coppicev1.DeleteSessionRequest) error {
	_, err := m.perform(ctx, newRequest(org, req), func(p *plan) error {
		session, err := m.store.Session(ctx, org, req.GetSession())
		if err == nil {
			m.erase(p, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_DELETED})
		}
		return err
	})
	return err
}

// erase plans the removal of a session's records, and then of its sandboxes.
func (m *Manager) erase(p *plan, session *store.Session, event *coppicev1.Event) {
	if event.SessionId = session.GetId(); !session.IsKeeper() {
		p.txn.AddEvent(session, event)
	}
	p.txn.DeleteSession(session)
	discard(p.txn, session)
	op, before := session.Record.GetOperation(), p.then
	p.then = func(life context.Context) {
		before(life)
		if start := op.GetStart(); start != nil {
			m.retire(life, start.GetNode(), startedRef(session, start))
		}
		if hasSandbox(cmp.Or(op.GetFrom(), session.GetState())) || session.Record.GetStranded() {
			m.retire(life, session.GetNode(), session.Sandbox())
		}
	}
}

// discard has all that nodes and storage hold of a deleted session removed.
func discard(txn *store.Txn, session *store.Session) {
	for _, node := range session.Record.GetNodes() {
		txn.AddGarbage(node, session.SnapshotRef(""))
	}
	if session.Record.GetFiled() {
		txn.AddGarbage(store.InStorage, session.SnapshotRef(""))
		txn.MarkBucketRecordStale(session.GetId())
	}
}
