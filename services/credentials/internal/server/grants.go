package server

import (
	"context"

	"google.golang.org/grpc"

	"github.com/coppice/coppice/internal/database"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
)

// grants serves gateways and nodes.
type grants struct {
	credentialsv1.UnimplementedGrantServiceServer
	*backend
}

func (g grants) WatchGrants(req *credentialsv1.WatchGrantsRequest, stream grpc.ServerStreamingServer[credentialsv1.WatchGrantsResponse]) error {
	if err := database.CheckOrganisation(req.GetSubject().GetOrganisation()); err != nil {
		return err
	}
	return g.secrets.Watch(stream.Context(), req, stream.Send)
}

func (g grants) UseSecret(ctx context.Context, req *credentialsv1.UseSecretRequest) (*credentialsv1.UseSecretResponse, error) {
	if err := database.CheckOrganisation(req.GetOrganisation()); err != nil {
		return nil, err
	}
	return &credentialsv1.UseSecretResponse{}, g.secrets.Use(ctx, req.GetOrganisation(), req.GetName(), req.GetScope())
}

func (g grants) GetAuthority(ctx context.Context, req *credentialsv1.GetAuthorityRequest) (*credentialsv1.GetAuthorityResponse, error) {
	return g.gatewayAuthority.Get(ctx, req.GetWithKey())
}
