package lifecycle

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// finish records the result, and then retires the sandbox that it has no use for.
func (r *run) finish(ctx context.Context) error {
	session, txn := r.session, r.store.Begin(r.session.GetOrganisation())
	oldNode, old := session.GetNode(), session.Sandbox()
	hadSandbox := hasSandbox(r.op.GetFrom()) || session.Record.GetStranded()
	event := &coppicev1.Event{Type: r.event, Rewound: r.op.GetLoss().GetRewound(), FilesLost: r.op.GetLoss().GetFilesLost()}

	if r.taken != nil {
		stampClock(r.taken, session)
	}
	session.Record.Operation, session.Record.Stranded = nil, false
	r.arrive()
	if r.op.GetKind() != opSnapshot {
		event.Message = cmp.Or(r.op.GetLoss().GetMessage(), session.GetStateReason())
	}
	if r.taken != nil {
		if err := r.noteLeaving(ctx, txn); err != nil {
			return err
		}
		event.SnapshotId = r.taken.GetSnapshot().GetId()
		r.keepTaken(txn)
	}
	if err := r.recordLoss(ctx, txn); err != nil {
		return err
	}
	if start := r.op.GetStart(); start != nil {
		if err := r.noteDetour(ctx, txn); err != nil {
			return err
		}
		event.SnapshotId = start.GetSnapshot().GetSnapshotId()
		event.Message = strings.Trim(event.GetMessage()+"; "+r.started(), "; ")
		if err := r.keepStoredOrigin(ctx); err != nil {
			return err
		}
	}
	if !r.routine() {
		addEvent(txn, session, event)
	}
	if err := r.commit(ctx, txn); err != nil {
		return err
	}
	if hadSandbox && r.op.GetKind() == opRollback {
		// It is frozen, and the caller has no use for its end.
		go r.retire(ctx, oldNode, old)
	} else if hadSandbox && (r.op.GetStart() != nil || !hasSandbox(session.GetState())) {
		r.retire(ctx, oldNode, old)
	}
	if retention.Stored(r.taken) {
		return r.fileNow(ctx, session)
	}
	if r.op.GetKind() == opSalvage {
		return r.ring(ctx, session)
	}
	return nil
}

// arrive puts the session in the state that the operation ends in.
func (r *run) arrive() {
	session := r.session
	if r.op.GetKind() == opSalvage {
		crashed(session, r.op.GetReason(), "restore the session to boot from its disk as it was then", r.op.GetEndUnseen())
		return
	}
	if r.op.GetKind() == opMove {
		// It sleeps on as it did, and for the same reason.
		session.State = r.op.GetFrom()
		return
	}
	if r.to == unchanged {
		return
	}
	// A caller's pause stays a caller's when it turns into a suspend.
	forIdleness := r.op.GetIfIdleFor() != nil
	session.Record.Dozing = forIdleness && (r.op.GetFrom() == running || session.Record.GetDozing())
	if r.op.GetKind() == opPause {
		session.Record.PausedByCaller = r.op.GetReason() == ""
	}
	to := r.to
	if r.op.GetStart().GetPaused() {
		to = paused
	}
	enter(session, to, r.op.GetReason(), r.op.GetIfIdleFor().AsDuration())
	if r.op.GetForShutdown() && !passed(session.GetSuspendTime()) {
		session.SuspendedForShutdown, session.Record.Dozing = true, true
		if r.op.GetWakeAfterRestart() && r.op.GetLoss() == nil {
			session.Record.WakeTime = timestamppb.Now()
		}
	}
	if passed(session.GetSuspendTime()) && (r.to == suspended || r.op.GetFrom() == suspended) {
		session.SuspendTime = nil
	}
}

// routine reports whether the operation is too frequent to be an event.
func (r *run) routine() bool {
	return slices.Contains([]coppicev1.SnapshotCause{
		coppicev1.SnapshotCause_SNAPSHOT_CAUSE_SCHEDULE, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_COMMAND, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_DIFF,
	}, r.op.GetTake().GetCause())
}

// noteLeaving marks a head that has stood for a while, so that it ages from now.
func (r *run) noteLeaving(ctx context.Context, txn *store.Txn) error {
	const aWhile = time.Minute
	head, err := r.snapshotIfAny(ctx, r.session, r.session.GetHeadSnapshotId())
	if head != nil && retention.Time(r.taken).Sub(retention.Time(head)) > aWhile {
		head.LeaveTime = r.taken.GetSnapshot().GetCreateTime()
		txn.PutSnapshot(head)
	}
	return err
}

// keepTaken adds the snapshot that was taken to the session's history.
func (r *run) keepTaken(txn *store.Txn) {
	session, snapshot := r.session, r.taken.GetSnapshot()
	session.HeadSnapshotId, r.taken.UndoSnapshotId = snapshot.GetId(), session.Record.GetUndoSnapshotId()
	if retention.Stored(r.taken) {
		session.StoredSnapshotId = snapshot.GetId()
	}
	if retention.Full(r.taken) {
		session.Record.Checkpoint = &recordv1.Checkpoint{Snapshot: session.SnapshotRef(snapshot.GetId())}
	}
	switch snapshot.GetCause() {
	case coppicev1.SnapshotCause_SNAPSHOT_CAUSE_COMMAND:
		session.Record.UndoSnapshotId = snapshot.GetId()
	case coppicev1.SnapshotCause_SNAPSHOT_CAUSE_FORK, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_DIFF:
		r.taken.UseTime = snapshot.GetCreateTime()
	default:
	}
	// That the disk can be taken does not mend a problem with the memory.
	if retention.Full(r.taken) || !strings.HasPrefix(session.GetSnapshotProblem(), fullProblem) {
		session.SnapshotProblem = ""
	}
	tidySoon(session)
	uploadSoon(session)
	txn.PutSnapshot(r.taken)
}

// noteDetour marks the head that the session leaves for another snapshot.
func (r *run) noteDetour(ctx context.Context, txn *store.Txn) (err error) {
	left, target := r.taken, r.op.GetStart().GetSnapshot().GetSnapshotId()
	if r.session.GetHeadSnapshotId() == target {
		return nil
	}
	if left == nil {
		left, err = r.snapshotIfAny(ctx, r.session, r.session.GetHeadSnapshotId())
	}
	if left != nil {
		left.Detour = &recordv1.Detour{Time: timestamppb.Now(), SnapshotId: target}
		txn.PutSnapshot(left)
	}
	return err
}

// keepStoredOrigin keeps the loss of the node from undoing a rollback.
func (r *run) keepStoredOrigin(ctx context.Context) error {
	if r.op.GetKind() != opRollback {
		return nil
	}
	head, err := r.snapshotIfAny(ctx, r.session, r.session.GetHeadSnapshotId())
	if retention.Stored(head) {
		r.session.StoredSnapshotId = r.session.GetHeadSnapshotId()
	}
	uploadSoon(r.session)
	return err
}

// started moves the session to its new sandbox, and says what that cost.
func (r *run) started() (message string) {
	session, start, kind := r.session, r.op.GetStart(), r.op.GetKind()
	if kind == opMove {
		message = "from node " + session.GetNode() + " to node " + start.GetNode()
	}
	session.Node, session.Isolation, session.Generation = start.GetNode(), start.GetIsolation(), start.GetGeneration()
	session.RuntimeDigest = r.runtime
	session.Size, session.SnapshotProblem = cmp.Or(start.GetSize(), session.GetSize()), ""
	session.Record.Recovery, session.Record.Checkpoint = nil, nil
	if r.op.GetFrom() == failed && kind != opRecover {
		session.Record.CrashTimes = nil
	}
	if start.GetSnapshot() != nil && !start.GetDiskOnly() {
		session.Record.Checkpoint = &recordv1.Checkpoint{Snapshot: start.GetSnapshot()}
	}
	if start.GetClock() != nil {
		setClock(session, start.GetClock().AsTime())
	} else if r.taken != nil {
		setClock(session, snapshotClock(r.taken))
	}
	// A fork's history begins after its parent's snapshot.
	session.HeadSnapshotId, session.Record.UndoSnapshotId = "", ""
	if start.GetSnapshot().GetSessionId() == session.GetId() {
		session.HeadSnapshotId, session.Record.UndoSnapshotId = start.GetSnapshot().GetSnapshotId(), start.GetUndoSnapshotId()
	}

	if kind == opCreate {
		if session.GetParentSessionId() != "" {
			message = "forked from " + session.GetParentSessionId()
		}
		return message
	}
	if !r.continues() {
		session.Epoch++
	}
	if start.GetDiskOnly() && r.op.GetLoss() == nil {
		message = "booted from the disk, so no process survived"
	}
	return message
}
