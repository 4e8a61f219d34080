package nodeapi

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	"github.com/coppice/coppice/services/scheduler/internal/approvals"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// maxHoldRequestBytes is larger than any request that a gateway builds.
const maxHoldRequestBytes = 128 << 10

// holds makes the requests that gateways hold wait for approval.
type holds struct {
	gatewayv1.UnimplementedHoldServiceServer
	approvals *approvals.Service
	// find returns a session if the gateway may ask about it.
	find func(ctx context.Context, org, id string) (*store.Session, error)
}

func (h holds) Hold(ctx context.Context, req *gatewayv1.HoldRequest) (*gatewayv1.HoldResponse, error) {
	if req.GetAsk().GetClaim() == "" || proto.Size(req) > maxHoldRequestBytes {
		return nil, status.Errorf(codes.InvalidArgument, "an approval request must have a claim, and be at most %d bytes long", maxHoldRequestBytes)
	}
	session, err := h.find(ctx, req.GetOrganisation(), req.GetSessionId())
	if err != nil {
		return nil, err
	}
	decision, id, err := h.approvals.Await(ctx, approvals.Request{Ask: req.GetAsk(), Session: session.Session})
	return &gatewayv1.HoldResponse{Decision: decision, ApprovalId: id}, err
}
