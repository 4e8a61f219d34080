package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"log/slog"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	"github.com/coppice/coppice/services/scheduler/internal/background"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// operation is the behaviour of one kind of operation.
type operation interface {
	// steps does the work on the nodes. Every step can be repeated, so a scheduler that takes over starts from the first.
	steps(context.Context) error
	// commit writes the result, and then destroys any sandbox that was replaced.
	commit(context.Context) error
	// abort undoes the steps, and returns the session to its earlier state.
	abort(context.Context) error
}

var operations = map[state.Trigger]func(*run) operation{
	state.Create:   func(r *run) operation { return createOp{r} },
	state.Pause:    func(r *run) operation { return pauseOp{r} },
	state.Resume:   func(r *run) operation { return resumeOp{r} },
	state.Snapshot: func(r *run) operation { return snapshotOp{r} },
	state.Suspend:  func(r *run) operation { return suspendOp{r} },
	state.Restore:  func(r *run) operation { return restoreOp{r} },
	state.Rollback: func(r *run) operation { return rollbackOp{r} },
	state.Salvage:  func(r *run) operation { return salvageOp{r} },
	state.Recover:  func(r *run) operation { return recoverOp{r} },
	state.Resize:   func(r *run) operation { return resizeOp{r} },
	state.Move:     func(r *run) operation { return moveOp{r} },
}

// run is one scheduler's attempt at an operation.
type run struct {
	*Runner
	session *store.Session
	op      *recordv1.Operation
	trigger state.Trigger
	// before is the session's status when the operation began, and old is its sandbox then.
	before state.Status
	old    sandbox
	// taken is the snapshot that the steps have taken, if any.
	taken *recordv1.Snapshot
	// earlierTicks is the old sandbox's ticks that must be in the history before the result.
	earlierTicks []*nodev1.Tick
	// runtime is the digest of the runtime build of the sandbox that the steps have started, if any.
	runtime string
	// continues is whether that sandbox goes on exactly where the old one stopped.
	continues bool
}

func newRun(r *Runner, session *store.Session) *run {
	op := session.Record.GetOperation()
	return &run{Runner: r, session: session, op: op, trigger: state.Trigger(op.GetKind()), before: state.Of(session), old: currentSandbox(session)}
}

// errNotIdle cancels an idle pause or suspend. Nothing has been done by then, so it is not a failure.
var errNotIdle = errors.New("the session was not idle after all, and its node has left it running")

// execute commits the operation, or else aborts it and returns why.
func (r *run) execute(ctx context.Context) error {
	newOperation := operations[r.trigger]
	if newOperation == nil {
		return status.Errorf(codes.Internal, "session %s has an operation of the unknown kind %d", r.session.GetId(), r.trigger)
	}
	op, cause := newOperation(r), status.Error(codes.Aborted, r.op.GetFailure())
	if r.op.GetFailure() == "" {
		switch cause = runSteps(ctx, op); {
		case cause == nil:
			if err := r.recordEarlierTicks(ctx); err != nil {
				return err
			}
			return op.commit(ctx)
		case errors.Is(cause, errNotIdle):
			state.End(r.session)
			return cmp.Or(r.write(ctx, r.newTxn()), errNotIdle)
		}
		cause = rpc.Wrap(NotFoundAsAborted(cause), "could not "+r.trigger.String()+" the session")
		// The failure is written before anything is undone. Otherwise a scheduler that takes
		// over could commit a snapshot that is older than the sandbox, which has run on since.
		r.op.Failure = status.Convert(cause).Message()
		r.session.Record.Step++
		if err := r.write(ctx, r.newTxn()); err != nil {
			return err
		}
	}
	slog.WarnContext(ctx, "aborting an operation", "session", r.session.GetId(), "error", r.op.GetFailure())
	return cmp.Or(op.abort(ctx), cause)
}

// runSteps has a time limit, so that a plugin that hangs does not block the session for ever.
func runSteps(ctx context.Context, op operation) error {
	ctx, cancel := context.WithTimeout(ctx, background.LongJob)
	defer cancel()
	return op.steps(ctx)
}

// recordEarlierTicks writes the ticks that the node has not yet reported in a batch. That is rare,
// and a write of their own lets the commit read the history as it really is.
func (r *run) recordEarlierTicks(ctx context.Context) error {
	ticks := snapshots.NewTicks(r.session, r.earlierTicks)
	if len(ticks) == 0 {
		return nil
	}
	head, err := r.Store.Head(ctx, r.session)
	if err != nil {
		return err
	}
	txn := r.newTxn()
	snapshots.AddTicks(txn, r.session, head, ticks)
	if err = r.write(ctx, txn); err == nil {
		MeasureTicks(ticks)
	}
	return err
}

// NotFoundAsAborted is for an error from a node or storage. A client would read NotFound as
// "there is no such session", and give the session up.
func NotFoundAsAborted(err error) error {
	if status.Code(err) == codes.NotFound {
		return status.Error(codes.Aborted, status.Convert(err).Message())
	}
	return err
}

func (r *run) newTxn() *store.Txn { return r.Store.Begin(r.session.GetOrganisation()) }

// write commits txn together with the session. If that fails, the operation is taken over later.
func (r *run) write(ctx context.Context, txn *store.Txn) error {
	txn.PutSession(r.session)
	err := txn.Commit(ctx)
	if !errors.Is(err, store.ErrConflict) {
		return err
	}
	if _, err := r.Store.Session(ctx, r.session.GetOrganisation(), r.session.GetId()); status.Code(err) == codes.NotFound {
		return r.cleanUpAfterDelete(ctx)
	}
	return status.Error(codes.Unavailable, "another scheduler has taken the operation over: repeat the request")
}

// cleanUpAfterDelete removes a snapshot or claim that the steps wrote after the session was deleted.
// If the record is missing only because Redis has lost it, everything in storage is kept.
func (r *run) cleanUpAfterDelete(ctx context.Context) error {
	txn := r.newTxn()
	txn.RequireDeleted(r.session.GetId())
	snapshots.RemoveAll(txn, r.session)
	err := txn.Commit(ctx)
	if errors.Is(err, store.ErrConflict) {
		return status.Errorf(codes.Aborted, "Redis has lost session %s: `coppice storage recover` brings back what was stored of it", r.session.GetId())
	}
	return cmp.Or(err, status.Errorf(codes.Aborted, "session %s was deleted meanwhile", r.session.GetId()))
}
