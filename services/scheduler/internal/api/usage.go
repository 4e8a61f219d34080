package api

import (
	"cmp"
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/auth"
	"github.com/coppice/coppice/services/scheduler/internal/store/usagestore"
)

type usageService struct {
	coppicev1.UnimplementedUsageServiceServer
	*Backend
}

func (u usageService) ListUsage(ctx context.Context, req *coppicev1.ListUsageRequest) (*coppicev1.ListUsageResponse, error) {
	org := cmp.Or(req.GetOrganisation(), organisation(ctx))
	if _, refusal := u.organisationRecord(ctx, org); refusal != nil {
		// The operator needs a deleted organisation's usage for its last bill.
		if r, _ := u.Store.Organisation(ctx, org); !r.GetDeleted() || !auth.IsOperator(caller(ctx)) {
			return nil, refusal
		}
	}
	calendar := usagestore.Days
	if req.GetPeriod() == coppicev1.UsagePeriod_USAGE_PERIOD_HOUR {
		calendar = usagestore.Hours
	}
	start, end := req.GetStartTime().AsTime(), time.Now()
	if requested := req.GetEndTime().AsTime(); req.GetEndTime() != nil && requested.Before(start) {
		return nil, status.Error(codes.InvalidArgument, "the end is before the start")
	} else if req.GetEndTime() != nil && requested.Before(end) {
		end = requested
	}
	if oldest := time.Now().Add(-calendar.Kept); start.Before(oldest) {
		start = oldest
	}
	if _, err := time.Parse(time.RFC3339, req.GetPageToken()); err != nil && req.GetPageToken() != "" {
		return nil, status.Error(codes.InvalidArgument, "the page token is not valid: use one from a previous response")
	}
	all, err := usagestore.Store{Store: u.Store}.Usage(ctx, org, calendar, start, end)
	response := &coppicev1.ListUsageResponse{}
	response.Usage, response.NextPageToken = pageOf(req, all, func(one *coppicev1.Usage) string { return one.GetStartTime().AsTime().Format(time.RFC3339) })
	return response, err
}
