package server

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/credentials/internal/keys"
)

func (p public) ListAuditRecords(ctx context.Context, req *coppicev1.ListAuditRecordsRequest) (*coppicev1.ListAuditRecordsResponse, error) {
	org, err := organisation(ctx)
	if err != nil {
		return nil, err
	}
	return p.audit.List(ctx, org, rpc.IncomingOrigin(ctx).GetCaller(), req, pageSize(req))
}

func (p public) VerifyAuditLog(ctx context.Context, req *coppicev1.VerifyAuditLogRequest) (*coppicev1.VerifyAuditLogResponse, error) {
	org, err := organisation(ctx)
	if err != nil {
		return nil, err
	}
	return p.audit.Verify(ctx, org, req.GetEarlierHead())
}

// Audit takes a gateway's records, which cannot speak for a caller or the control plane.
func (g grants) Audit(ctx context.Context, req *credentialsv1.AuditRequest) (*credentialsv1.AuditResponse, error) {
	if err := keys.CheckOrganisation(req.GetOrganisation()); err != nil {
		return nil, err
	}
	for _, r := range req.GetRecords() {
		if !gatewayActions[r.GetAction()] || r.GetCaller() != nil || r.GetApiMethod() != "" || r.GetAdministrative() {
			return nil, status.Error(codes.InvalidArgument, "a gateway records only its sandboxes' traffic")
		}
	}
	full, err := g.audit.Append(ctx, req)
	return &credentialsv1.AuditResponse{Full: full}, err
}

var gatewayActions = map[coppicev1.AuditAction]bool{
	coppicev1.AuditAction_AUDIT_ACTION_LOOKUP:    true,
	coppicev1.AuditAction_AUDIT_ACTION_CONNECT:   true,
	coppicev1.AuditAction_AUDIT_ACTION_REQUEST:   true,
	coppicev1.AuditAction_AUDIT_ACTION_TOOL_CALL: true,
	coppicev1.AuditAction_AUDIT_ACTION_APPROVAL:  true,
}

// trail serves the control plane.
type trail struct {
	credentialsv1.UnimplementedTrailServiceServer
	*backend
}

func (t trail) AddRecords(ctx context.Context, req *credentialsv1.AddRecordsRequest) (*credentialsv1.AddRecordsResponse, error) {
	if err := keys.CheckOrganisation(req.GetBatch().GetOrganisation()); err != nil {
		return nil, err
	}
	_, err := t.audit.Append(ctx, req.GetBatch())
	return &credentialsv1.AddRecordsResponse{}, err
}

func (t trail) KeepRecord(ctx context.Context, req *credentialsv1.KeepRecordRequest) (*credentialsv1.KeepRecordResponse, error) {
	if err := keys.CheckOrganisation(req.GetOrganisation()); err != nil {
		return nil, err
	}
	if req.GetRecord() == nil {
		return nil, status.Error(codes.InvalidArgument, "the request has no record")
	}
	return &credentialsv1.KeepRecordResponse{}, t.audit.Keep(ctx, req.GetOrganisation(), req.GetId(), req.GetRecord())
}

func (t trail) ArchiveRecords(ctx context.Context, _ *credentialsv1.ArchiveRecordsRequest) (*credentialsv1.ArchiveRecordsResponse, error) {
	return &credentialsv1.ArchiveRecordsResponse{}, t.audit.ArchiveAll(ctx)
}
