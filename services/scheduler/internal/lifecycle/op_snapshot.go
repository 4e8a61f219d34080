package lifecycle

import (
	"context"

	"github.com/coppice/coppice/internal/ids"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Take describes a snapshot to be taken.
type Take struct {
	Full  bool
	Cause coppicev1.SnapshotCause
	Name  string
	// BeforeCommand is the command that an undo to this snapshot takes back.
	BeforeCommand string
}

// Snapshot plans a snapshot of a running or paused session.
func (p *Plan) Snapshot(session *store.Session, take Take) error {
	return p.begin(session, state.Snapshot, &recordv1.Operation{Take: p.newSnapshot(session, take)})
}

// newSnapshot describes the snapshot that an operation will take, and puts its id in the receipt.
func (p *Plan) newSnapshot(session *store.Session, take Take) *coppicev1.Snapshot {
	snapshot := &coppicev1.Snapshot{
		Id:               ids.Snapshot.New(),
		SessionId:        session.GetId(),
		Name:             take.Name,
		Kind:             coppicev1.SnapshotKind_SNAPSHOT_KIND_DISK,
		Cause:            take.Cause,
		BeforeCommand:    take.BeforeCommand,
		ParentSnapshotId: session.GetHeadSnapshotId(),
	}
	if take.Full {
		snapshot.Kind = coppicev1.SnapshotKind_SNAPSHOT_KIND_FULL
	}
	p.Receipt.SnapshotId = snapshot.GetId()
	return snapshot
}

type snapshotOp struct{ *run }

func (o snapshotOp) steps(ctx context.Context) error { return o.inOrder(ctx, o.takeStep()) }

func (o snapshotOp) commit(ctx context.Context) error {
	txn := o.newTxn()
	if err := o.applyResult(ctx, txn, nil); err != nil {
		return err
	}
	switch o.op.GetTake().GetCause() {
	case coppicev1.SnapshotCause_SNAPSHOT_CAUSE_SCHEDULE, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_COMMAND, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_DIFF:
		// These are too frequent to be events.
	default:
		state.AddEvent(txn, o.session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_SNAPSHOT_CREATED, SnapshotId: o.op.GetTake().GetId()})
	}
	return o.write(ctx, txn)
}

// abort need not resume the sandbox, because the node does that itself after a snapshot.
func (o snapshotOp) abort(ctx context.Context) error {
	txn := o.revertRecord()
	if take := o.op.GetTake(); take.GetCause() == coppicev1.SnapshotCause_SNAPSHOT_CAUSE_SCHEDULE {
		snapshots.RecordProblem(txn, o.session, isFull(take), o.op.GetFailure())
	} else {
		state.AddEvent(txn, o.session, o.failureEvent())
	}
	return o.write(ctx, txn)
}
