package server

import (
	"context"

	"google.golang.org/grpc"

	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	"github.com/coppice/coppice/services/credentials/internal/keys"
)

// grants serves gateways and nodes.
type grants struct {
	credentialsv1.UnimplementedGrantServiceServer
	*backend
}

func (g grants) WatchGrants(req *credentialsv1.WatchGrantsRequest, stream grpc.ServerStreamingServer[credentialsv1.WatchGrantsResponse]) error {
	if err := keys.CheckOrganisation(req.GetSubject().GetOrganisation()); err != nil {
		return err
	}
	return g.secrets.Watch(stream.Context(), req, stream.Send)
}

func (g grants) UseSecret(ctx context.Context, req *credentialsv1.UseSecretRequest) (*credentialsv1.UseSecretResponse, error) {
	if err := keys.CheckOrganisation(req.GetOrganisation()); err != nil {
		return nil, err
	}
	return &credentialsv1.UseSecretResponse{}, g.secrets.Use(ctx, req.GetOrganisation(), req.GetName(), req.GetScope())
}

func (g grants) GetAuthority(ctx context.Context, req *credentialsv1.GetAuthorityRequest) (*credentialsv1.GetAuthorityResponse, error) {
	return g.authority.Get(ctx, req.GetWithKey())
}

func (g grants) PutNote(ctx context.Context, req *credentialsv1.PutNoteRequest) (*credentialsv1.PutNoteResponse, error) {
	if err := keys.CheckOrganisation(req.GetSubject().GetOrganisation()); err != nil {
		return nil, err
	}
	value, err := g.notes.Put(ctx, req)
	return &credentialsv1.PutNoteResponse{Value: value}, err
}

func (g grants) GetNote(ctx context.Context, req *credentialsv1.GetNoteRequest) (*credentialsv1.GetNoteResponse, error) {
	if err := keys.CheckOrganisation(req.GetSubject().GetOrganisation()); err != nil {
		return nil, err
	}
	value, err := g.notes.Get(ctx, req)
	return &credentialsv1.GetNoteResponse{Value: value}, err
}
