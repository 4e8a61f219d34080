package approvals

import (
	"context"
	"crypto/sha256"
	"fmt"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/approval"
	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/policy"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Request is one attempt at something that a policy asks about.
type Request struct {
	*gatewayv1.Ask
	// Session has no id if the request would make it.
	Session *coppicev1.Session
	// Caller is nil for a request from inside the sandbox.
	Caller *coppicev1.Caller
	// Waiting, if set, is told each approval that it waits for.
	Waiting func(id string)
}

// waiter is a request that is being held.
type waiter struct {
	Request
	digest string
	// id is the approval that it waits for, if any yet.
	id     string
	answer *coppicev1.Decision
}

// Hold waits for the answer to a request, and returns it with its approval's id.
func (d *Desk) Hold(ctx context.Context, req Request) (_ *coppicev1.Decision, approvalID string, _ error) {
	org := req.Session.GetOrganisation()
	switch id, err := d.store.Standing(ctx, org, req.Session.GetId(), req.GetScopes()); {
	case err != nil:
		return nil, "", err
	case id != "":
		return standing(id), id, nil
	case len(req.GetDigest()) == 0:
		return policy.Deny(approval.NotCoveredRule, "nothing has been approved for the session that allows this"), "", nil
	}
	// So no answer serves another session, a fork included, or another key.
	w := &waiter{Request: req, digest: fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%s/%s/%x", req.Session.GetId(), Driver(req.Caller), req.GetDigest())))}
	var told string
	err := d.store.UntilApprovals(ctx, org, func(*store.Inbox) (bool, error) {
		err := d.attempt(ctx, org, func(c *change) error { return w.step(ctx, c) })
		if err == nil && w.answer == nil && w.id != told && w.Waiting != nil {
			told = w.id
			w.Waiting(told)
		}
		return w.answer != nil, err
	})
	return w.answer, w.id, err
}

// step takes the answer that is there for the request, or else sees that it has been asked for.
func (w *waiter) step(ctx context.Context, c *change) (err error) {
	id, waited := w.id, w.id != ""
	if !waited {
		if id, err = c.store.ApprovalFor(ctx, c.org, w.digest); err != nil {
			return err
		}
	}
	a, err := c.store.Approval(ctx, c.org, id)
	switch {
	case err != nil:
		return err
	case a == nil:
	case a.Pending():
		w.id = id
		return nil
	case a.GetState() != expired && a.GetUseTime() == nil && !overdue(a) && (waited || !a.Approved() || !a.GetForSession()):
		a.UseTime, a.Record.Claim = timestamppb.Now(), w.GetClaim()
		c.txn.PutApproval(c.inbox, a)
		if err := c.txn.Commit(ctx); err != nil {
			return err
		}
		fallthrough
	case waited && (!a.Approved() || a.GetForSession()),
		a.Record.GetClaim() == w.GetClaim() && time.Since(a.GetUseTime().AsTime()) < repeatWithin:
		w.id, w.answer = id, decisionOf(a)
		return nil
	}
	if waited {
		// An identical request has used the approval, and a third may have asked anew.
		w.id = ""
		return w.step(ctx, c)
	}
	return w.open(ctx, c)
}

func (w *waiter) open(ctx context.Context, c *change) error {
	var all, own int
	for _, entry := range c.inbox.GetEntries() {
		if entry.GetPending() {
			if all++; entry.GetSessionId() == w.Session.GetId() {
				own++
			}
		}
	}
	if own >= maxPendingBySession || all >= maxPending {
		w.answer = policy.Deny(approval.LimitRule, fmt.Sprintf("this needs approval, but %d of a session's requests may wait for that, and %d of an organisation's; try again when some are answered", maxPendingBySession, maxPending))
		return nil
	}
	settings, err := c.Settings(ctx, c.org)
	if err != nil {
		return err
	}
	shown := &coppicev1.Approval{
		Id: ids.Approval.New(), SessionId: w.Session.GetId(), SessionName: w.Session.GetName(), Project: w.Session.GetProject(),
		Request: w.GetRequest(), Decision: w.GetDecision(), Requester: party(w.Caller),
		CreateTime: timestamppb.Now(), ExpireTime: timestamppb.New(time.Now().Add(settings.GetTimeout().AsDuration())),
	}
	a := &store.Approval{Approval: shown, Record: &recordv1.Approval{Approval: shown, Digest: w.digest, Scopes: w.GetScopes(), Driver: Driver(w.Caller)}}
	if err := c.enter(ctx, a, pending, w.Caller); err != nil {
		return err
	}
	w.id = a.GetId()
	return nil
}
