package lifecycle

import (
	"context"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Create plans the first sandbox of a new session. The sessions that one plan creates, as the
// children of a fork, succeed or fail together.
func (p *Plan) Create(session *store.Session, start *recordv1.Start) error {
	if err := p.begin(session, state.Create, &recordv1.Operation{Start: start}); err != nil {
		return err
	}
	p.Receipt.SessionIds = append(p.Receipt.SessionIds, session.GetId())
	for _, sibling := range p.begun {
		sibling.Record.Operation.Siblings = p.Receipt.GetSessionIds()
	}
	return nil
}

type createOp struct{ *run }

func (o createOp) steps(ctx context.Context) error {
	return o.inOrder(ctx, o.startStep(startOptions{}))
}

func (o createOp) commit(ctx context.Context) error {
	txn, note := o.newTxn(), ""
	if err := o.applyResult(ctx, txn, o.startedStatus()); err != nil {
		return err
	}
	if parent := o.session.GetParentSessionId(); parent != "" {
		note = "forked from " + parent
	}
	o.addEvent(txn, coppicev1.EventType_EVENT_TYPE_CREATED, note)
	return o.write(ctx, txn)
}

// abort deletes the session and its siblings.
func (o createOp) abort(ctx context.Context) error {
	org := o.session.GetOrganisation()
	_, err := o.Perform(ctx, idempotency.NoKey(org), func(p *Plan) error {
		family, err := o.Store.Sessions(ctx, org, append([]string{o.session.GetId()}, o.op.GetSiblings()...))
		if family[o.session.GetId()] == nil {
			return err
		}
		idempotency.Withdraw(p.Txn, o.op.GetReceiptId())
		for _, session := range family {
			p.Delete(session, o.failureEvent())
		}
		return nil
	})
	return err
}
