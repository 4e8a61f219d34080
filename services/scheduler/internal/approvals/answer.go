package approvals

import (
	"cmp"
	"context"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/enum"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store/approvalstore"
)

type answerRequest interface {
	GetRequestId() string
	GetId() string
	GetReason() string
}

// Approve allows a pending request.
func (s *Service) Approve(ctx context.Context, by *coppicev1.Caller, req *coppicev1.ApproveRequest) (*coppicev1.Approval, error) {
	a, err := s.answer(ctx, by, req, approved, func(c *change, a *approvalstore.Approval) error {
		if !a.Pending() || isOverdue(a) {
			return alreadyAnsweredError(a)
		}
		if err := c.checkApprover(ctx, a, by); err != nil {
			return err
		}
		if a.ForSession = req.GetForSession(); !a.GetForSession() {
			return nil
		} else if a.GetSessionId() == "" {
			return status.Error(codes.FailedPrecondition, "the request has no session yet, so it can only be approved once")
		}
		c.txn.ApproveForSession(a)
		return nil
	})
	if err == nil && a.GetForSession() {
		err = s.approveCovered(ctx, by, a)
	}
	return a, err
}

// checkApprover stops an agent from approving its own requests with its own key.
func (c *change) checkApprover(ctx context.Context, a *approvalstore.Approval, by *coppicev1.Caller) error {
	actors := []string{a.Record.GetDriver()}
	if a.GetSessionId() != "" {
		session, err := c.store.Session(ctx, c.org, a.GetSessionId())
		if status.Code(err) == codes.NotFound {
			return status.Errorf(codes.FailedPrecondition, "the session of approval %s has been deleted", a.GetId())
		} else if err != nil {
			return err
		}
		c.txn.RequireUnchanged(session)
		actors = append(actors, session.Record.GetActors()...)
	}
	if slices.Contains(actors, ActorKeyID(by)) {
		return status.Errorf(codes.PermissionDenied, "this key made the request or has worked in its session, so it cannot approve %s: use another key, with the role approver", a.GetId())
	}
	return nil
}

// approveCovered approves the pending requests that a new approval for the session covers.
func (s *Service) approveCovered(ctx context.Context, by *coppicev1.Caller, cover *coppicev1.Approval) error {
	org := by.GetOrganisation()
	inbox, err := s.store.Inbox(ctx, org)
	if err != nil {
		return err
	}
	for _, entry := range inbox.GetEntries() {
		if !entry.GetPending() || entry.GetSessionId() != cover.GetSessionId() {
			continue
		}
		a, err := s.store.Approval(ctx, org, entry.GetId())
		if err != nil {
			return err
		} else if a == nil {
			continue
		}
		if id, err := s.store.SessionApproval(ctx, org, a.GetSessionId(), a.Record.GetScopes()); err != nil {
			return err
		} else if id != "" {
			// If this fails, the request was answered meanwhile, or simply stays pending.
			_, _ = s.Approve(ctx, by, &coppicev1.ApproveRequest{Id: a.GetId(), Reason: "covered by " + cover.GetId()})
		}
	}
	return nil
}

// Deny refuses a pending request, or withdraws an approval that could still allow a request.
func (s *Service) Deny(ctx context.Context, by *coppicev1.Caller, req *coppicev1.DenyRequest) (*coppicev1.Approval, error) {
	return s.answer(ctx, by, req, denied, func(c *change, a *approvalstore.Approval) error {
		switch {
		case a.Approved() && a.GetForSession():
			c.txn.RevokeForSession(a)
			a.Record.Claim = ""
		case !a.Open() || isOverdue(a):
			return alreadyAnsweredError(a)
		}
		return nil
	})
}

func (s *Service) answer(ctx context.Context, by *coppicev1.Caller, req answerRequest, state coppicev1.ApprovalState, check func(*change, *approvalstore.Approval) error) (result *coppicev1.Approval, _ error) {
	err := s.transact(ctx, by.GetOrganisation(), func(c *change) error {
		a, err := s.store.Approval(ctx, c.org, req.GetId())
		if a == nil {
			return cmp.Or(err, approvalstore.NotFound(req.GetId()))
		}
		if result = a.Approval; a.GetState() == state && req.GetRequestId() != "" && req.GetRequestId() == a.Record.GetAnswerId() {
			return nil
		}
		if err := check(c, a); err != nil {
			return err
		}
		a.Decider, a.DecideTime, a.Reason, a.Record.AnswerId = party(by), timestamppb.Now(), req.GetReason(), req.GetRequestId()
		if a.ExpireTime = timestamppb.New(time.Now().Add(unusedAnswerTTL)); state == approved && a.GetForSession() {
			a.ExpireTime = nil
		}
		return c.commitState(ctx, a, state, by)
	})
	return result, err
}

func alreadyAnsweredError(a *approvalstore.Approval) error {
	state := a.GetState()
	if a.Open() && isOverdue(a) {
		state = expired
	}
	return status.Errorf(codes.FailedPrecondition, "approval %s is already %s", a.GetId(), enum.Name(state))
}
