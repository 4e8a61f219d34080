package lifecycle

import (
	"cmp"
	"context"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// RestoreOptions says how a session is restored.
type RestoreOptions struct {
	// DiskOnly boots the snapshot's disk, and ignores its memory.
	DiskOnly bool
	// Paused pauses the session as soon as it has started.
	Paused bool
}

// Restore plans to start a suspended or failed session from its newest snapshot.
func (p *Plan) Restore(ctx context.Context, session *store.Session, options RestoreOptions) error {
	if err := cmp.Or(state.Check(session, state.Restore), p.runner.CheckKeyRevoked(session.GetOrganisation())); err != nil {
		return err
	}
	from, err := p.runner.Snapshots.LatestOrOrigin(ctx, session)
	if err != nil {
		return err
	}
	start, err := p.Place(session, session.GetSize(), from, options.DiskOnly)
	if err != nil {
		return err
	}
	start.Paused = options.Paused
	loss, err := p.runner.lossIfFailed(ctx, session, from, start.GetDiskOnly())
	if err != nil {
		return err
	}
	return p.begin(session, state.Restore, &recordv1.Operation{Start: start, Loss: loss})
}

type restoreOp struct{ *run }

func (o restoreOp) steps(ctx context.Context) error {
	return o.inOrder(ctx, o.startStep(startOptions{continues: o.before.State == state.Suspended, adopts: true}))
}

func (o restoreOp) commit(ctx context.Context) error {
	txn := o.newTxn()
	if err := o.applyRestart(ctx, txn, coppicev1.EventType_EVENT_TYPE_RESTORED); err != nil {
		return err
	}
	return o.writeAndDestroyOld(ctx, txn)
}

func (o restoreOp) abort(ctx context.Context) error { return o.revert(ctx) }
