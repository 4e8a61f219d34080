package nodeapi

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/rpc"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	"github.com/coppice/coppice/services/scheduler/internal/approvals"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// maxAsk is above any question that a gateway puts together.
const maxAsk = 128 << 10

// holds has gateways' requests wait for approval.
type holds struct {
	gatewayv1.UnimplementedHoldServiceServer
	desk *approvals.Desk
	// find returns a session that the gateway may ask for.
	find func(ctx context.Context, org, id string) (*store.Session, error)
}

// LocalHolds returns the server for the gateway of one machine.
func (b *Backend) LocalHolds() *grpc.Server {
	server := rpc.NewServer()
	gatewayv1.RegisterHoldServiceServer(server, holds{desk: b.Approvals, find: b.Store.Session})
	return server
}

func (h holds) Hold(ctx context.Context, req *gatewayv1.HoldRequest) (*gatewayv1.HoldResponse, error) {
	if req.GetAsk().GetClaim() == "" || proto.Size(req) > maxAsk {
		return nil, status.Errorf(codes.InvalidArgument, "a question needs a claim, and has at most %d bytes", maxAsk)
	}
	session, err := h.find(ctx, req.GetOrganisation(), req.GetSessionId())
	if err != nil {
		return nil, err
	}
	decision, id, err := h.desk.Hold(ctx, approvals.Request{Ask: req.GetAsk(), Session: session.Session})
	return &gatewayv1.HoldResponse{Decision: decision, ApprovalId: id}, err
}
