package api

import (
	"cmp"
	"context"
	"slices"

	"google.golang.org/grpc"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/auth"
	"github.com/coppice/coppice/services/scheduler/internal/store/approvalstore"
)

type approvalService struct {
	coppicev1.UnimplementedApprovalServiceServer
	*Backend
}

func (b *Backend) approvalStore() approvalstore.Store { return approvalstore.Store{Store: b.Store} }

func canSeeApproval(ctx context.Context, a *coppicev1.Approval) bool {
	return auth.CanSee(caller(ctx), a.GetSessionId(), a.GetProject())
}

func (s approvalService) find(ctx context.Context, id string) (*coppicev1.Approval, error) {
	a, err := s.approvalStore().Approval(ctx, organisation(ctx), id)
	if a == nil || !canSeeApproval(ctx, a.Approval) {
		return nil, cmp.Or(err, approvalstore.NotFound(id))
	}
	return a.Approval, nil
}

func (s approvalService) ListApprovals(ctx context.Context, req *coppicev1.ListApprovalsRequest) (*coppicev1.ListApprovalsResponse, error) {
	session, err := requestedSessionID(ctx, req.GetSession())
	if err != nil {
		return nil, err
	}
	page, next, err := s.approvalStore().ListApprovals(ctx, organisation(ctx), req, pageSize(req), func(a *coppicev1.Approval) bool {
		return canSeeApproval(ctx, a) && cmp.Or(session, a.GetSessionId()) == a.GetSessionId() && cmp.Or(req.GetState(), a.GetState()) == a.GetState()
	})
	return &coppicev1.ListApprovalsResponse{Approvals: page, NextPageToken: next}, err
}

func (s approvalService) GetApproval(ctx context.Context, req *coppicev1.GetApprovalRequest) (*coppicev1.GetApprovalResponse, error) {
	a, err := s.find(ctx, req.GetId())
	return &coppicev1.GetApprovalResponse{Approval: a}, err
}

func (s approvalService) WatchApprovals(req *coppicev1.WatchApprovalsRequest, stream grpc.ServerStreamingServer[coppicev1.WatchApprovalsResponse]) error {
	ctx := stream.Context()
	session, err := requestedSessionID(ctx, req.GetSession())
	if err != nil {
		return err
	}
	// The headers tell the caller that the stream is open, even if nothing is pending.
	if err := stream.SendHeader(nil); err != nil {
		return err
	}
	var before []string
	return s.approvalStore().UntilApprovals(ctx, organisation(ctx), func(inbox *approvalstore.Inbox) (bool, error) {
		var now []string
		for _, entry := range inbox.GetEntries() {
			if entry.GetPending() && cmp.Or(session, entry.GetSessionId()) == entry.GetSessionId() {
				now = append(now, entry.GetId())
			}
		}
		for _, id := range slices.Concat(before, now) {
			if slices.Contains(before, id) && slices.Contains(now, id) {
				continue
			}
			a, err := s.approvalStore().Approval(ctx, organisation(ctx), id)
			if a != nil && canSeeApproval(ctx, a.Approval) {
				err = stream.Send(&coppicev1.WatchApprovalsResponse{Approval: a.Approval})
			}
			if err != nil {
				return false, err
			}
		}
		before = now
		return false, nil
	})
}

func (s approvalService) Approve(ctx context.Context, req *coppicev1.ApproveRequest) (*coppicev1.ApproveResponse, error) {
	a, err := s.find(ctx, req.GetId())
	if err == nil {
		a, err = s.Approvals.Approve(ctx, caller(ctx), req)
	}
	return &coppicev1.ApproveResponse{Approval: a}, err
}

func (s approvalService) Deny(ctx context.Context, req *coppicev1.DenyRequest) (*coppicev1.DenyResponse, error) {
	a, err := s.find(ctx, req.GetId())
	if err == nil {
		a, err = s.Approvals.Deny(ctx, caller(ctx), req)
	}
	return &coppicev1.DenyResponse{Approval: a}, err
}

func (s approvalService) GetApprovalSettings(ctx context.Context, _ *coppicev1.GetApprovalSettingsRequest) (*coppicev1.GetApprovalSettingsResponse, error) {
	settings, err := s.Approvals.Settings(ctx, organisation(ctx))
	return &coppicev1.GetApprovalSettingsResponse{Settings: settings}, err
}

func (s approvalService) SetApprovalTimeout(ctx context.Context, req *coppicev1.SetApprovalTimeoutRequest) (*coppicev1.SetApprovalTimeoutResponse, error) {
	if err := s.Approvals.SetTimeout(ctx, organisation(ctx), req.GetTimeout()); err != nil {
		return nil, err
	}
	settings, err := s.Approvals.Settings(ctx, organisation(ctx))
	return &coppicev1.SetApprovalTimeoutResponse{Settings: settings}, err
}

func (s approvalService) SetWebhook(ctx context.Context, req *coppicev1.SetWebhookRequest) (*coppicev1.SetWebhookResponse, error) {
	return s.Approvals.SetWebhook(ctx, organisation(ctx), req)
}

func (s approvalService) DeleteWebhook(ctx context.Context, _ *coppicev1.DeleteWebhookRequest) (*coppicev1.DeleteWebhookResponse, error) {
	return &coppicev1.DeleteWebhookResponse{}, s.Approvals.DeleteWebhook(ctx, organisation(ctx))
}
