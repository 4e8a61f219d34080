package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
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
		cause = rpc.Wrap(cause, "could not "+r.verb+" the session")
		// Recorded before anything is undone: once the sandbox has run on, whoever
		// takes over must not go forward with the snapshot from before.
		r.op.Failure = status.Convert(cause).Message()
		r.session.Record.Step++
		if err := r.commit(ctx, r.store.Begin(r.session.GetOrganisation())); err != nil {
			return err
		}
	}
	slog.Warn("undoing a step", "session", r.session.GetId(), "error", r.op.GetFailure())
	return cmp.Or(r.undo(ctx), cause)
}

func (r *run) forward(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, stepsTimeout)
	defer cancel()
	for _, step := range r.steps {
		if err := step(r, ctx); err != nil {
			return err
		}
	}
	return nil
}

// commit writes the session with txn. If that fails, the reconciler carries on.
func (r *run) commit(ctx context.Context, txn *store.Txn) error {
	txn.PutSession(r.session)
	err := txn.Commit(ctx)
	if !errors.Is(err, store.ErrConflict) {
		return err
	}
	if _, err := r.store.Session(ctx, r.session.GetOrganisation(), r.session.GetId()); status.Code(err) == codes.NotFound {
		// The steps may have written a snapshot after the delete had cleared up.
		late := r.store.Begin(r.session.GetOrganisation())
		late.AddGarbage(cmp.Or(r.op.GetStart().GetNode(), r.session.GetNode()), r.session.SnapshotRef(""))
		if err := late.Commit(ctx); err != nil {
			return err
		}
		return status.Errorf(codes.Aborted, "session %s was deleted meanwhile", r.session.GetId())
	}
	return status.Error(codes.Unavailable, "another scheduler has taken the step over: repeat the request")
}

// finish records the result, and then retires the sandbox that it has no use for.
func (r *run) finish(ctx context.Context) error {
	session, txn := r.session, r.store.Begin(r.session.GetOrganisation())
	oldNode, old := session.GetNode(), session.Sandbox()
	hadSandbox := hasSandbox(r.op.GetFrom()) || session.Record.GetStranded()
	event := &coppicev1.Event{Type: r.event}

	session.State, session.StateReason = cmp.Or(r.to, r.op.GetFrom()), ""
	session.Record.Operation, session.Record.Stranded = nil, false
	if r.taken != nil {
		event.SnapshotId = r.taken.GetSnapshot().GetId()
		session.HeadSnapshotId = event.GetSnapshotId()
		if isStored(r.taken) {
			session.StoredSnapshotId = event.GetSnapshotId()
		}
		txn.PutSnapshot(r.taken)
	}
	if start := r.op.GetStart(); start != nil {
		event.SnapshotId, event.Message = start.GetSnapshot().GetSnapshotId(), r.started()
	}
	if r.op.GetKind() == opSalvage {
		session.StateReason = r.op.GetReason() + "; restore the session to boot from its disk as it was then"
		event.Message = session.GetStateReason()
	}
	addEvent(txn, session, event)
	if err := r.commit(ctx, txn); err != nil {
		return err
	}
	if hadSandbox && (r.op.GetStart() != nil || !hasSandbox(session.GetState())) {
		r.retire(ctx, oldNode, old)
	}
	return nil
}

// started moves the session to its new sandbox, and says what that cost.
func (r *run) started() (message string) {
	session, start := r.session, r.op.GetStart()
	session.Node, session.Isolation, session.Generation = start.GetNode(), start.GetIsolation(), start.GetGeneration()
	if !slices.Contains(session.Record.GetNodes(), start.GetNode()) {
		session.Record.Nodes = append(session.Record.Nodes, start.GetNode())
	}
	if r.op.GetKind() == opCreate {
		if session.GetParentSessionId() != "" {
			message = "forked from " + session.GetParentSessionId()
		}
		return message
	}
	session.HeadSnapshotId = start.GetSnapshot().GetSnapshotId()
	if continues := r.op.GetKind() == opRestore && r.op.GetFrom() == suspended && !start.GetDiskOnly(); !continues {
		session.Epoch++
	}
	if start.GetDiskOnly() {
		message = "booted from the disk, so no process survived"
	}
	return message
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
	if back := map[state]step{running: (*run).resume, paused: (*run).pause}[r.op.GetFrom()]; back != nil {
		ctx, cancel := context.WithTimeout(ctx, stepsTimeout)
		defer cancel()
		if err := back(r, ctx); err != nil {
			slog.Warn("could not put a sandbox back as it was", "session", session.GetId(), "error", err)
		}
	}

	txn := r.store.Begin(session.GetOrganisation())
	session.State, session.Record.Operation = r.op.GetFrom(), nil
	if r.op.GetTake() != nil {
		txn.AddGarbage(session.GetNode(), session.SnapshotRef(r.op.GetTake().GetId()))
	}
	withdrawReceipt(txn, r.op)
	if r.op.GetKind() == opSalvage {
		// It is tried again at each report, which would flood the events.
		session.StateReason = r.op.GetReason() + "; " + r.op.GetFailure()
	} else {
		addEvent(txn, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_STEP_FAILED, Message: r.op.GetFailure()})
	}
	return r.commit(ctx, txn)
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
	err := m.fleet.Call(ctx, node, func(client nodev1.SandboxServiceClient) error {
		_, err := client.DestroySandbox(ctx, &nodev1.DestroySandboxRequest{Ref: ref})
		return err
	})
	if err != nil {
		slog.Warn("could not destroy a sandbox yet", "session", ref.GetSessionId(), "generation", ref.GetGeneration(), "error", err)
	}
}

func withdrawReceipt(txn *store.Txn, op *recordv1.Operation) {
	if op.GetReceiptId() != "" {
		txn.DeleteReceipt(op.GetReceiptId())
	}
}

func addEvent(txn *store.Txn, session *store.Session, event *coppicev1.Event) {
	event.SessionId, event.State = session.GetId(), session.GetState()
	txn.AddEvent(event)
}

func isStored(snapshot *recordv1.Snapshot) bool {
	return snapshot.GetSnapshot().GetDurability() == coppicev1.Durability_DURABILITY_STORED
}

func describeTime(snapshot *recordv1.Snapshot) string {
	return fmt.Sprintf("snapshot %s of %s", snapshot.GetSnapshot().GetId(), snapshot.GetSnapshot().GetCreateTime().AsTime().Format(time.RFC3339))
}
