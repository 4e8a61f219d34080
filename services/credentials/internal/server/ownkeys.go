package server

import (
	"context"
	"errors"
	"io"

	"google.golang.org/grpc"

	"github.com/coppice/coppice/internal/database"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	"github.com/coppice/coppice/services/credentials/internal/vaults"
)

// ownKeyService implements OwnKeyService.
type ownKeyService struct {
	credentialsv1.UnimplementedOwnKeyServiceServer
	*backend
}

func (o ownKeyService) ListOwnKeys(ctx context.Context, _ *credentialsv1.ListOwnKeysRequest) (*credentialsv1.ListOwnKeysResponse, error) {
	orgs, err := o.ownKeys.Organisations(ctx)
	return &credentialsv1.ListOwnKeysResponse{Organisations: orgs}, err
}

func (o ownKeyService) GetOwnKey(ctx context.Context, req *credentialsv1.GetOwnKeyRequest) (*credentialsv1.GetOwnKeyResponse, error) {
	if err := database.CheckOrganisation(req.GetOrganisation()); err != nil {
		return nil, err
	}
	state, err := o.ownKeys.Describe(ctx, req.GetOrganisation())
	return &credentialsv1.GetOwnKeyResponse{State: state}, err
}

func (o ownKeyService) FinishRewrap(ctx context.Context, req *credentialsv1.FinishRewrapRequest) (*credentialsv1.FinishRewrapResponse, error) {
	org := req.GetOrganisation()
	if err := database.CheckOrganisation(org); err != nil {
		return nil, err
	}
	// Create the data key if there is none. Otherwise a concurrent call could still store one
	// that is wrapped by the previous key.
	if _, err := o.dataKeys.Get(ctx, org); err != nil {
		return nil, err
	}
	if err := o.dataKeys.Migrate(ctx, org, &vaults.Tally{}); err != nil {
		return nil, err
	}
	hasOwnKey, err := o.dataKeys.HasOwnKey(ctx, org)
	if hasOwnKey {
		err = o.secrets.EncryptAll(ctx, org)
	}
	if err != nil {
		return nil, err
	}
	return &credentialsv1.FinishRewrapResponse{}, o.ownKeys.FinishChange(ctx, org, req.GetChangeTime())
}

func (o ownKeyService) ForgetRootKey(ctx context.Context, req *credentialsv1.ForgetRootKeyRequest) (*credentialsv1.ForgetRootKeyResponse, error) {
	if err := database.CheckOrganisation(req.GetOrganisation()); err != nil {
		return nil, err
	}
	return &credentialsv1.ForgetRootKeyResponse{}, o.ownKeys.ForgetRootKey(ctx, req.GetOrganisation(), req.GetForgetTime())
}

func (o ownKeyService) LockForCleanup(stream grpc.BidiStreamingServer[credentialsv1.LockForCleanupRequest, credentialsv1.LockForCleanupResponse]) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	if err := database.CheckOrganisation(first.GetOrganisation()); err != nil {
		return err
	}
	return o.ownKeys.LockForCleanup(stream.Context(), first.GetOrganisation(), func(state *credentialsv1.OwnKeyState) (*credentialsv1.CleanupResult, error) {
		if err := stream.Send(&credentialsv1.LockForCleanupResponse{State: state}); err != nil {
			return nil, err
		}
		second, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil, nil
		}
		return second.GetResult(), err
	})
}
