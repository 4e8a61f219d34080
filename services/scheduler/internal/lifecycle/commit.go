package lifecycle

import (
	"cmp"
	"context"
	"log/slog"
	"strings"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/background"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// This file has the parts that the operations' commits and aborts are made of.

// applyResult ends the operation in the next status, and records the snapshot, the loss and the
// new sandbox that it has, if any. Nil leaves the status as it is.
func (r *run) applyResult(ctx context.Context, txn *store.Txn, next *state.Status) error {
	session := r.session
	if r.taken != nil {
		if err := r.Snapshots.Add(ctx, txn, session, r.taken); err != nil {
			return err
		}
	}
	state.End(session)
	if next != nil {
		if err := state.Transition(session, r.trigger, *next); err != nil {
			return err
		}
		// Clear a suspend deadline that has passed, so that it does not suspend the session again after a restore.
		if store.Passed(session.GetSuspendTime()) && (next.State == state.Suspended || r.before.State == state.Suspended) {
			session.SuspendTime = nil
		}
	}
	if err := r.recordLoss(ctx, txn); err != nil || r.op.GetStart() == nil {
		return err
	}
	return r.recordStart(ctx, txn)
}

// addEvent describes the result. note is added to the loss or the reason, if there is one.
func (r *run) addEvent(txn *store.Txn, kind coppicev1.EventType, note string) {
	loss, start := r.op.GetLoss(), r.op.GetStart()
	event := &coppicev1.Event{Type: kind, Rewound: loss.GetRewound(), FilesLost: loss.GetFilesLost(), SnapshotId: r.taken.GetSnapshot().GetId()}
	if start != nil {
		event.SnapshotId = start.GetSnapshot().GetSnapshotId()
	}
	event.Message = strings.Trim(cmp.Or(loss.GetMessage(), r.session.GetStateReason())+"; "+note, "; ")
	state.AddEvent(txn, r.session, event)
}

// writeAndDestroyOld writes the result, and only then destroys the sandbox that the session had.
func (r *run) writeAndDestroyOld(ctx context.Context, txn *store.Txn) error {
	if err := r.write(ctx, txn); err != nil {
		return err
	}
	if r.before.NeedsNode() {
		r.destroyOrLog(ctx, r.old)
	}
	if retention.Stored(r.taken) {
		return r.Snapshots.PersistRecord(ctx, r.session.GetOrganisation(), r.session.GetId())
	}
	return nil
}

// revertSandboxes destroys the new sandbox, and pauses or resumes the old one as it was. If a
// node cannot be reached, the reconciler does this after the node's next report.
func (r *run) revertSandboxes(ctx context.Context) {
	if r.op.GetStart() != nil {
		r.destroyOrLog(ctx, newSandbox(r.session))
	}
	if revert := map[state.State]step{state.Running: r.resumeStep(), state.Paused: r.pauseStep()}[r.before.State]; revert.do != nil {
		ctx, cancel := context.WithTimeout(ctx, background.LongJob)
		defer cancel()
		if err := revert.do(ctx); err != nil {
			slog.WarnContext(ctx, "could not return a sandbox to its earlier state", "session", r.session.GetId(), "error", err)
		}
	}
}

// revertRecord returns a transaction that ends the operation without a result.
func (r *run) revertRecord() *store.Txn {
	txn := r.newTxn()
	state.End(r.session)
	if take := r.op.GetTake(); take != nil {
		txn.AddGarbage(r.old.node, r.session.SnapshotRef(take.GetId()))
		if !r.Fleet.Alive(r.old.node) {
			txn.AddGarbage(store.InStorage, r.session.SnapshotRef(take.GetId()))
		}
	}
	idempotency.Withdraw(txn, r.op.GetReceiptId())
	return txn
}

// revert is the usual abort: it puts the sandboxes and the record back, and adds an event.
func (r *run) revert(ctx context.Context) error {
	r.revertSandboxes(ctx)
	txn := r.revertRecord()
	state.AddEvent(txn, r.session, r.failureEvent())
	return r.write(ctx, txn)
}

func (r *run) failureEvent() *coppicev1.Event {
	return &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_STEP_FAILED, Message: r.op.GetFailure()}
}
