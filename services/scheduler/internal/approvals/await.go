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
	"github.com/coppice/coppice/services/scheduler/internal/store/approvalstore"
)

// Request is one attempt at an action that needs approval.
type Request struct {
	*gatewayv1.Ask
	// Session has no id if the request would create it.
	Session *coppicev1.Session
	// Caller is nil for a request from inside the sandbox.
	Caller *coppicev1.Caller
	// OnWait, if set, is called with the id of each approval that the request waits for.
	OnWait func(id string)
}

// waiter is a request that is waiting for its answer.
type waiter struct {
	Request
	digest string
	// id is that of its approval, once it has one.
	id     string
	answer *coppicev1.Decision
}

// Await waits for the answer to a request, and returns it with its approval's id.
func (s *Service) Await(ctx context.Context, req Request) (_ *coppicev1.Decision, approvalID string, _ error) {
	org := req.Session.GetOrganisation()
	switch id, err := s.store.SessionApproval(ctx, org, req.Session.GetId(), req.GetScopes()); {
	case err != nil:
		return nil, "", err
	case id != "":
		return sessionWideDecision(id), id, nil
	case len(req.GetDigest()) == 0:
		return policy.Deny(approval.NotCoveredRule, "no approval for the session covers this request"), "", nil
	}
	// The digest includes the session and the key, so no other session or key can use the answer.
	w := &waiter{Request: req, digest: fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%s/%s/%x", req.Session.GetId(), ActorKeyID(req.Caller), req.GetDigest())))}
	var announced string
	err := s.store.UntilApprovals(ctx, org, func(*approvalstore.Inbox) (bool, error) {
		err := s.transact(ctx, org, func(c *change) error { return w.poll(ctx, c) })
		if err == nil && w.answer == nil && w.id != announced && w.OnWait != nil {
			announced = w.id
			w.OnWait(announced)
		}
		return w.answer != nil, err
	})
	return w.answer, w.id, err
}

// poll takes the request's answer if there is one. Otherwise it makes sure that an approval is pending.
func (w *waiter) poll(ctx context.Context, c *change) (err error) {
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
	// An answer that nobody has used yet is claimed for this attempt.
	case a.GetState() != expired && a.GetUseTime() == nil && !isOverdue(a) && (waited || !a.Approved() || !a.GetForSession()):
		a.UseTime, a.Record.Claim = timestamppb.Now(), w.GetClaim()
		c.txn.PutApproval(c.inbox, a)
		if err := c.txn.Commit(ctx); err != nil {
			return err
		}
		fallthrough
	// Denials, expiries and approvals for the session reach every waiter. A one-time approval
	// reaches only the attempt that claimed it.
	case waited && (!a.Approved() || a.GetForSession()),
		a.Record.GetClaim() == w.GetClaim() && time.Since(a.GetUseTime().AsTime()) < usedAnswerTTL:
		w.id, w.answer = id, decisionOf(a)
		return nil
	}
	if waited {
		// An identical request has used up the approval. Look again, since another may have
		// created a new one.
		w.id = ""
		return w.poll(ctx, c)
	}
	return w.createApproval(ctx, c)
}

func (w *waiter) createApproval(ctx context.Context, c *change) error {
	var all, own int
	for _, entry := range c.inbox.GetEntries() {
		if entry.GetPending() {
			if all++; entry.GetSessionId() == w.Session.GetId() {
				own++
			}
		}
	}
	if own >= maxPendingPerSession || all >= maxPending {
		w.answer = policy.Deny(approval.LimitRule, fmt.Sprintf("this needs approval, but only %d of a session's requests and %d of an organisation's may be pending; try again when some are answered", maxPendingPerSession, maxPending))
		return nil
	}
	settings, err := c.Settings(ctx, c.org)
	if err != nil {
		return err
	}
	public := &coppicev1.Approval{
		Id: ids.Approval.New(), SessionId: w.Session.GetId(), SessionName: w.Session.GetName(), Project: w.Session.GetProject(),
		Request: w.GetRequest(), Decision: w.GetDecision(), Requester: party(w.Caller),
		CreateTime: timestamppb.Now(), ExpireTime: timestamppb.New(time.Now().Add(settings.GetTimeout().AsDuration())),
	}
	a := &approvalstore.Approval{Approval: public, Record: &recordv1.Approval{Approval: public, Digest: w.digest, Scopes: w.GetScopes(), Driver: ActorKeyID(w.Caller)}}
	if err := c.commitState(ctx, a, pending, w.Caller); err != nil {
		return err
	}
	w.id = a.GetId()
	return nil
}
