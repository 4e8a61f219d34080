package lifecycle

import (
	"cmp"
	"context"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Resume plans to thaw a paused session.
func (p *Plan) Resume(session *store.Session) error {
	if err := cmp.Or(state.Check(session, state.Resume), p.runner.CheckKeyRevoked(session.GetOrganisation())); err != nil {
		return err
	}
	return p.begin(session, state.Resume, &recordv1.Operation{})
}

type resumeOp struct{ *run }

func (o resumeOp) steps(ctx context.Context) error { return o.inOrder(ctx, o.resumeStep()) }

func (o resumeOp) commit(ctx context.Context) error {
	txn := o.newTxn()
	if err := o.applyResult(ctx, txn, &state.Status{State: state.Running}); err != nil {
		return err
	}
	o.addEvent(txn, coppicev1.EventType_EVENT_TYPE_RESUMED, "")
	return o.write(ctx, txn)
}

func (o resumeOp) abort(ctx context.Context) error { return o.revert(ctx) }
