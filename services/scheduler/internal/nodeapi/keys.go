package nodeapi

import (
	"context"

	"github.com/coppice/coppice/internal/mtls"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
)

// keys forwards calls for data keys to the credentials service, if the node has access to the key.
type keys struct {
	credentialsv1.UnimplementedKeyServiceServer
	*Backend
	service credentialsv1.KeyServiceClient
}

func (k keys) check(ctx context.Context, org string) error {
	if org == "" {
		return nil // The operator's key protects the shared templates, which every node runs.
	}
	needed, err := k.Store.HasKeyAccess(ctx, org, mtls.Caller(ctx).Node)
	return requireAccess(ctx, needed, err, "the key of "+org)
}

func (k keys) WrapKey(ctx context.Context, req *credentialsv1.WrapKeyRequest) (*credentialsv1.WrapKeyResponse, error) {
	if err := k.check(ctx, req.GetOrganisation()); err != nil {
		return nil, err
	}
	return k.service.WrapKey(ctx, req)
}

func (k keys) UnwrapKey(ctx context.Context, req *credentialsv1.UnwrapKeyRequest) (*credentialsv1.UnwrapKeyResponse, error) {
	if err := k.check(ctx, req.GetOrganisation()); err != nil {
		return nil, err
	}
	return k.service.UnwrapKey(ctx, req)
}
