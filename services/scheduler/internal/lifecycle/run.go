package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// stepsTimeout frees a session from a plugin that hangs. It allows for moving
// hundreds of GiB.
const stepsTimeout = time.Hour

// run is one scheduler's attempt at an operation.
type run struct {
	*Manager
	transition
	session *store.Session
	op      *recordv1.Operation
	// taken is the snapshot that the steps have made so far, if any.
	taken *recordv1.Snapshot
	// runtime is the build of the sandbox that they have started, if any.
	runtime string
	// calledOff says that it was neither needed nor done.
	calledOff bool
}

func newRun(m *Manager, session *store.Session) *run {
	op := session.Record.GetOperation()
	return &run{Manager: m, transition: machine[op.GetKind()], session: session, op: op}
}

// execute finishes the operation, or else undoes it and returns why.
func (r *run) execute(ctx context.Context) error {
	cause := status.Error(codes.Aborted, r.op.GetFailure())
	if r.op.GetFailure() == "" {
		if cause = r.forward(ctx); cause == nil {
			return r.finish(ctx)
		}
		if errors.Is(cause, errNotIdle) {
			r.session.State, r.session.Record.Operation, r.calledOff = r.op.GetFrom(), nil, true
			return r.commit(ctx, r.store.Begin(r.session.GetOrganisation()))
		}
		cause = rpc.Wrap(goneMeanwhile(cause), "could not "+r.verb+" the session")
		// Recorded before anything is undone: once the sandbox has run on, whoever
		// takes over must not go forward with the snapshot from before.
		r.op.Failure = status.Convert(cause).Message()
		r.session.Record.Step++
		if err := r.commit(ctx, r.store.Begin(r.session.GetOrganisation())); err != nil {
			return err
		}
	}
	slog.WarnContext(ctx, "undoing a step", "session", r.session.GetId(), "error", r.op.GetFailure())
	return cmp.Or(r.undo(ctx), cause)
}

// goneMeanwhile keeps what a node or storage lacks from passing for a session that does
// not exist, which a client would give up.
func goneMeanwhile(err error) error {
	if status.Code(err) == codes.NotFound {
		return status.Error(codes.Aborted, status.Convert(err).Message())
	}
	return err
}

func (r *run) forward(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, stepsTimeout)
	defer cancel()
	for _, step := range r.steps {
		if err := r.observeStep(ctx, step); err != nil {
			if step.name == startStep.name || !r.takenBefore(ctx, err) {
				return err
			}
			if r.op.GetStart() != nil {
				return r.observeStep(ctx, startStep)
			}
			break
		}
	}
	return nil
}

// takenBefore finds the snapshot of a suspend or move in storage, when the node has lost it
// or is lost. The operation was then finished once, and Redis has lost that write. To undo it
// would delete the snapshot.
func (r *run) takenBefore(ctx context.Context, failure error) bool {
	if kind := r.op.GetKind(); (kind != opSuspend && kind != opMove) || (status.Code(failure) != codes.NotFound && r.fleet.Alive(r.session.GetNode())) {
		return false
	}
	dossier, _ := r.readDossier(ctx, r.session.GetOrganisation(), r.session.GetId()) // Without it, the step's failure stands.
	taken := indexByID(dossier.GetSnapshots())[r.op.GetTake().GetId()]
	if taken == nil {
		return false
	}
	if r.taken = taken; !retention.Full(taken) {
		r.fellBack("")
	}
	return true
}

// commit writes the session with txn. If that fails, the reconciler carries on.
func (r *run) commit(ctx context.Context, txn *store.Txn) error {
	txn.PutSession(r.session)
	err := txn.Commit(ctx)
	if !errors.Is(err, store.ErrConflict) {
		return err
	}
	if _, err := r.store.Session(ctx, r.session.GetOrganisation(), r.session.GetId()); status.Code(err) == codes.NotFound {
		return r.clearUpAfterDelete(ctx)
	}
	return status.Error(codes.Unavailable, "another scheduler has taken the step over: repeat the request")
}

// clearUpAfterDelete removes a snapshot or a claim that the steps wrote after the delete had
// cleared up. A session that Redis has only lost keeps all that storage has of it.
func (r *run) clearUpAfterDelete(ctx context.Context) error {
	txn := r.store.Begin(r.session.GetOrganisation())
	txn.RequireDeleted(r.session.GetId())
	discard(txn, r.session)
	err := txn.Commit(ctx)
	if errors.Is(err, store.ErrConflict) {
		return status.Errorf(codes.Aborted, "Redis has lost session %s: `coppice storage recover` brings back what was stored of it", r.session.GetId())
	}
	return cmp.Or(err, status.Errorf(codes.Aborted, "session %s was deleted meanwhile", r.session.GetId()))
}

// undo returns the session to the state that it came from. What a node that
// cannot be reached misses of this is put right when it next reports.
func (r *run) undo(ctx context.Context) error {
	session := r.session
	if r.op.GetKind() == opCreate {
		return r.abandon(ctx)
	}
	if start := r.op.GetStart(); start != nil {
		r.retire(ctx, start.GetNode(), startedRef(session, start))
	}
	if back, ok := map[state]step{running: resumeStep, paused: pauseStep}[r.op.GetFrom()]; ok && r.during != unchanged {
		ctx, cancel := context.WithTimeout(ctx, stepsTimeout)
		defer cancel()
		if err := back.do(r, ctx); err != nil {
			slog.WarnContext(ctx, "could not put a sandbox back as it was", "session", session.GetId(), "error", err)
		}
	}

	txn := r.store.Begin(session.GetOrganisation())
	session.State, session.Record.Operation = r.op.GetFrom(), nil
	if r.op.GetTake() != nil {
		txn.AddGarbage(session.GetNode(), session.SnapshotRef(r.op.GetTake().GetId()))
		if !r.fleet.Alive(session.GetNode()) {
			txn.AddGarbage(store.InStorage, session.SnapshotRef(r.op.GetTake().GetId()))
		}
	}
	withdrawReceipt(txn, r.op)
	r.noteFailure(txn)
	return r.commit(ctx, txn)
}

// A session's snapshot problem begins with one of these.
const diskProblem, fullProblem = "disk snapshots fail: ", "full snapshots fail: "

// noteFailure says that the operation failed. What is tried again every few seconds
// must not flood the events.
func (r *run) noteFailure(txn *store.Txn) {
	session, failure := r.session, r.op.GetFailure()
	switch take := r.op.GetTake(); {
	case r.op.GetKind() == opSalvage:
		session.StateReason = r.op.GetReason() + "; " + failure
		return
	case r.op.GetKind() == opRecover:
		if known := recoveryFailed(session, failure); known {
			return
		}
	case r.op.GetReason() != "":
		session.Record.SleepRetryTime = timestamppb.New(time.Now().Add(sleepRetry))
	case take.GetCause() == coppicev1.SnapshotCause_SNAPSHOT_CAUSE_SCHEDULE:
		known := session.GetSnapshotProblem() != ""
		if session.SnapshotProblem = diskProblem + failure; take.GetKind() == coppicev1.SnapshotKind_SNAPSHOT_KIND_FULL {
			session.SnapshotProblem = fullProblem + failure
		}
		if known {
			return
		}
	}
	addEvent(txn, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_STEP_FAILED, Message: failure})
}

// abandon removes a session that could not be created, with its siblings.
func (r *run) abandon(ctx context.Context) error {
	org := r.session.GetOrganisation()
	_, err := r.perform(ctx, request{org: org}, func(p *plan) error {
		family, err := r.store.Sessions(ctx, org, append([]string{r.session.GetId()}, r.op.GetSiblings()...))
		if family[r.session.GetId()] == nil {
			return err
		}
		withdrawReceipt(p.txn, r.op)
		for _, session := range family {
			r.erase(p, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_STEP_FAILED, Message: r.op.GetFailure()})
		}
		return nil
	})
	return err
}

// retireTimeout bounds the wait for a node that hangs.
const retireTimeout = 30 * time.Second

// retire destroys a sandbox that the records have given up. If that fails, it is
// reaped when its node next reports it.
func (m *Manager) retire(ctx context.Context, node string, ref *nodev1.SandboxRef) {
	ctx, cancel := context.WithTimeout(ctx, retireTimeout)
	defer cancel()
	if err := m.destroy(ctx, node, ref); err != nil {
		slog.WarnContext(ctx, "could not destroy a sandbox yet", "session", ref.GetSessionId(), "generation", ref.GetGeneration(), "error", err)
	}
}

func (m *Manager) destroy(ctx context.Context, node string, ref *nodev1.SandboxRef) error {
	return m.fleet.Call(ctx, node, func(client nodev1.SandboxServiceClient) error {
		_, err := client.DestroySandbox(ctx, &nodev1.DestroySandboxRequest{Ref: ref})
		return err
	})
}

func withdrawReceipt(txn *store.Txn, op *recordv1.Operation) {
	if op.GetReceiptId() != "" {
		txn.DeleteReceipt(op.GetReceiptId())
	}
}

func addEvent(txn *store.Txn, session *store.Session, event *coppicev1.Event) {
	event.SessionId, event.State = session.GetId(), session.GetState()
	txn.AddEvent(session, event)
}

func describeTime(snapshot *recordv1.Snapshot) string {
	return fmt.Sprintf("snapshot %s of %s", snapshot.GetSnapshot().GetId(), snapshot.GetSnapshot().GetCreateTime().AsTime().Format(time.RFC3339))
}
