package api

import (
	"cmp"
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const defaultJoinTokenTTL = time.Hour

type nodeService struct {
	coppicev1.UnimplementedNodeServiceServer
	*Backend
}

func (n nodeService) ListNodes(_ context.Context, req *coppicev1.ListNodesRequest) (*coppicev1.ListNodesResponse, error) {
	page, next := pageOf(req, n.Fleet.List(), (*coppicev1.Node).GetId)
	return &coppicev1.ListNodesResponse{Nodes: page, NextPageToken: next}, nil
}

func (n nodeService) CreateJoinToken(ctx context.Context, req *coppicev1.CreateJoinTokenRequest) (*coppicev1.CreateJoinTokenResponse, error) {
	if n.Certificate == nil {
		return nil, status.Error(codes.FailedPrecondition, "this stack is one machine, which no node can join: start it with `coppice up --fleet HOST:PORT`")
	}
	response := &coppicev1.CreateJoinTokenResponse{
		Token: n.Certificate.NewToken(), ExpireTime: timestamppb.New(time.Now().Add(cmp.Or(req.GetTtl().AsDuration(), defaultJoinTokenTTL))),
	}
	return response, n.Store.Nodes.PutJoinToken(ctx, response.GetToken(), &recordv1.JoinToken{ExpireTime: response.GetExpireTime()})
}

func (n nodeService) RevokeJoinTokens(ctx context.Context, _ *coppicev1.RevokeJoinTokensRequest) (*coppicev1.RevokeJoinTokensResponse, error) {
	return &coppicev1.RevokeJoinTokensResponse{}, n.Store.Nodes.DeleteJoinTokens(ctx)
}

func (n nodeService) DrainNode(ctx context.Context, req *coppicev1.DrainNodeRequest) (*coppicev1.DrainNodeResponse, error) {
	return n.Drainer.Drain(ctx, req)
}

func (n nodeService) UndrainNode(ctx context.Context, req *coppicev1.UndrainNodeRequest) (*coppicev1.UndrainNodeResponse, error) {
	return &coppicev1.UndrainNodeResponse{}, n.Fleet.SetDraining(ctx, req.GetNode(), false)
}

func (n nodeService) DeleteNode(ctx context.Context, req *coppicev1.DeleteNodeRequest) (*coppicev1.DeleteNodeResponse, error) {
	return &coppicev1.DeleteNodeResponse{}, n.Drainer.DeleteNode(ctx, req)
}
