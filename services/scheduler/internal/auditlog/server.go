package auditlog

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	backupv1 "github.com/coppice/coppice/proto/coppice/backup/v1"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

var gatewayActions = map[coppicev1.AuditAction]bool{
	coppicev1.AuditAction_AUDIT_ACTION_LOOKUP:    true,
	coppicev1.AuditAction_AUDIT_ACTION_CONNECT:   true,
	coppicev1.AuditAction_AUDIT_ACTION_REQUEST:   true,
	coppicev1.AuditAction_AUDIT_ACTION_TOOL_CALL: true,
	coppicev1.AuditAction_AUDIT_ACTION_APPROVAL:  true,
}

// GatewayServer implements AuditLogService.
type GatewayServer struct {
	gatewayv1.UnimplementedAuditLogServiceServer
	Log *Log
}

// AddRecords accepts only records of traffic, so that a gateway cannot forge those of API calls.
func (s GatewayServer) AddRecords(ctx context.Context, req *gatewayv1.AddRecordsRequest) (*gatewayv1.AddRecordsResponse, error) {
	for _, r := range req.GetRecords() {
		if !gatewayActions[r.GetAction()] || r.GetCaller() != nil || r.GetApiMethod() != "" || r.GetAdministrative() {
			return nil, status.Error(codes.InvalidArgument, "a gateway records only its sandboxes' traffic")
		}
	}
	full, err := s.Log.Append(ctx, req)
	return &gatewayv1.AddRecordsResponse{Full: full}, err
}

// BackupServer implements BackupService.
type BackupServer struct {
	backupv1.UnimplementedBackupServiceServer
	Log *Log
}

// ArchiveAuditLogs implements BackupService.
func (s BackupServer) ArchiveAuditLogs(ctx context.Context, _ *backupv1.ArchiveAuditLogsRequest) (*backupv1.ArchiveAuditLogsResponse, error) {
	return &backupv1.ArchiveAuditLogsResponse{}, s.Log.ArchiveAll(ctx)
}
