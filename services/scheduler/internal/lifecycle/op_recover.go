package lifecycle

import (
	"cmp"
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const (
	// checkpointAttempts is how many of a recovery's attempts may restore memory. Later ones boot the disk.
	checkpointAttempts = 2
	// maxRewind is the most work that a recovery gives up in order to get processes back or to avoid
	// a damaged disk, unless the session's own schedule leaves longer gaps.
	maxRewind = 30 * time.Minute
)

// Recover plans the next attempt at restarting a failed session automatically.
func (p *Plan) Recover(ctx context.Context, session *store.Session) error {
	recovery := state.Of(session).Recovery
	from, diskOnly, err := p.runner.recoveryPoint(ctx, session)
	if err != nil {
		return err
	}
	start, err := p.Place(session, session.GetSize(), from, diskOnly)
	if status.Code(err) == codes.FailedPrecondition && recovery.GetAttempts() > checkpointAttempts {
		// None of the remaining nodes can restore this memory.
		start, err = p.Place(session, session.GetSize(), from, true)
	}
	if err != nil {
		return err
	}
	start.Paused = recovery.GetPaused()
	loss, err := p.runner.lossOnStart(ctx, session, from, start.GetDiskOnly(), recovery.GetReason())
	if err != nil {
		return err
	}
	reason := cmp.Or(loss.GetMessage(), recovery.GetReason()+", and the session came back from "+snapshots.Describe(from)+" with nothing lost")
	return p.begin(session, state.Recover, &recordv1.Operation{Start: start, Reason: reason, Loss: loss})
}

// recoveryPoint chooses the snapshot that a failed session comes back from.
func (r *Runner) recoveryPoint(ctx context.Context, session *store.Session) (from *recordv1.Snapshot, diskOnly bool, err error) {
	current := state.Of(session)
	mayRestoreMemory := current.Recovery.GetAttempts() <= checkpointAttempts
	newest, err := r.Snapshots.LatestOrOrigin(ctx, session)
	switch {
	case err != nil:
		return nil, false, err
	case current.Stranded():
		// The node is lost, so the newest stored snapshot is the only choice.
		return newest, false, nil
	case !mayRestoreMemory || newest.GetSnapshot().GetId() != session.GetHeadSnapshotId():
		return newest, !mayRestoreMemory, nil
	}
	if newest.GetInfo().GetDiskDamaged() {
		if previous, err := r.Snapshots.IfAvailable(ctx, parentOf(session, newest)); err != nil {
			return nil, false, err
		} else if previous != nil && mayRewindTo(session, previous) {
			newest = previous
		}
	}
	checkpoint, err := r.Snapshots.IfAvailable(ctx, session.Record.GetCheckpoint().GetSnapshot())
	if checkpoint != nil && (snapshots.HasDisk(checkpoint, newest.GetInfo().GetDiskId()) ||
		(session.GetOnCrash() == coppicev1.CrashPolicy_CRASH_POLICY_CHECKPOINT && mayRewindTo(session, checkpoint))) {
		return checkpoint, false, nil
	}
	return newest, false, err
}

func mayRewindTo(session *store.Session, snapshot *recordv1.Snapshot) bool {
	return state.WorkSince(session, snapshot) <= max(maxRewind, 2*session.GetSnapshotSchedule().GetFullInterval().AsDuration())
}

// parentOf names the snapshot before one of the session's, or else the one that the session was created from.
func parentOf(session *store.Session, snapshot *recordv1.Snapshot) *nodev1.SnapshotRef {
	if id := snapshot.GetSnapshot().GetParentSnapshotId(); id != "" {
		return session.SnapshotRef(id)
	}
	return snapshots.Origin(session)
}

type recoverOp struct{ *run }

func (o recoverOp) steps(ctx context.Context) error {
	return o.inOrder(ctx, o.startStep(startOptions{adopts: true}))
}

func (o recoverOp) commit(ctx context.Context) error {
	txn := o.newTxn()
	if err := o.applyResult(ctx, txn, o.startedStatus()); err != nil {
		return err
	}
	o.addEvent(txn, coppicev1.EventType_EVENT_TYPE_RECOVERED, o.bootNote())
	return o.writeAndDestroyOld(ctx, txn)
}

func (o recoverOp) abort(ctx context.Context) error {
	o.revertSandboxes(ctx)
	txn := o.revertRecord()
	if err := state.RecordFailedRecovery(txn, o.session, o.op.GetFailure()); err != nil {
		return err
	}
	return o.write(ctx, txn)
}
