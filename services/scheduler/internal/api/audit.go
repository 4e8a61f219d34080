package api

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/ids"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// clockSkew allows for a gateway whose clock is behind.
const clockSkew = 10 * time.Minute

type auditService struct {
	coppicev1.UnimplementedAuditServiceServer
	*Backend
}

func (a auditService) ListAuditRecords(ctx context.Context, req *coppicev1.ListAuditRecordsRequest) (*coppicev1.ListAuditRecordsResponse, error) {
	if req.GetSession() == "" {
		req.Session = caller(ctx).GetSessionId()
	}
	if req.GetSession() != "" {
		session, err := a.Store.Session(ctx, organisation(ctx), req.GetSession())
		// A session's records outlast it.
		if err != nil && (status.Code(err) != codes.NotFound || !ids.Session.Is(req.GetSession())) {
			return nil, err
		}
		if err == nil {
			req.Session = session.GetId()
			// Records from before the session was created need not be read.
			if earliest := session.GetCreateTime().AsTime().Add(-clockSkew); earliest.After(req.GetStartTime().AsTime()) {
				req.StartTime = timestamppb.New(earliest)
			}
		}
	}
	return a.AuditLog.List(ctx, organisation(ctx), caller(ctx), req, pageSize(req))
}

func (a auditService) VerifyAuditLog(ctx context.Context, req *coppicev1.VerifyAuditLogRequest) (*coppicev1.VerifyAuditLogResponse, error) {
	return a.AuditLog.Verify(ctx, organisation(ctx), req.GetEarlierHead())
}
