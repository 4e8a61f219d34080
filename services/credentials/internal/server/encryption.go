package server

import (
	"context"

	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/credentials/internal/keys"
	"github.com/coppice/coppice/services/credentials/internal/vaults"
)

// encryption begins the changes of own keys. The scheduler, which reaches the bucket
// and the nodes, finishes them and fills in the answers.
type encryption struct {
	coppicev1.UnimplementedEncryptionServiceServer
	*backend
}

func (e encryption) SetEncryptionKey(ctx context.Context, req *coppicev1.SetEncryptionKeyRequest) (*coppicev1.SetEncryptionKeyResponse, error) {
	org, err := organisation(ctx)
	if err != nil {
		return nil, err
	}
	return &coppicev1.SetEncryptionKeyResponse{}, e.own.Set(ctx, org, req)
}

func (e encryption) RotateEncryptionKey(ctx context.Context, req *coppicev1.RotateEncryptionKeyRequest) (*coppicev1.RotateEncryptionKeyResponse, error) {
	org, err := organisation(ctx)
	if err != nil {
		return nil, err
	}
	return &coppicev1.RotateEncryptionKeyResponse{}, e.own.Rotate(ctx, org, req)
}

func (e encryption) UnsetEncryptionKey(ctx context.Context, req *coppicev1.UnsetEncryptionKeyRequest) (*coppicev1.UnsetEncryptionKeyResponse, error) {
	org, err := organisation(ctx)
	if err != nil {
		return nil, err
	}
	return &coppicev1.UnsetEncryptionKeyResponse{}, e.own.Unset(ctx, org, req)
}

// dataKeys is KeyService.
type dataKeys struct {
	*keys.Server
	*backend
}

func (d dataKeys) FinishRewrap(ctx context.Context, req *credentialsv1.FinishRewrapRequest) (*credentialsv1.FinishRewrapResponse, error) {
	org := req.GetOrganisation()
	if err := keys.CheckOrganisation(org); err != nil {
		return nil, err
	}
	// Made now if there is none, or one that is being made the old way could land later.
	if _, err := d.ring.Key(ctx, org); err != nil {
		return nil, err
	}
	if err := d.ring.Migrate(ctx, org, &vaults.Tally{}); err != nil {
		return nil, err
	}
	own, err := d.ring.UnderOwnKey(ctx, org)
	if own {
		err = d.secrets.Seal(ctx, org)
	}
	if err != nil {
		return nil, err
	}
	return &credentialsv1.FinishRewrapResponse{}, d.own.Finish(ctx, org, req.GetChangeTime())
}

func (d dataKeys) DropOwnKey(ctx context.Context, req *credentialsv1.DropOwnKeyRequest) (*credentialsv1.DropOwnKeyResponse, error) {
	if err := keys.CheckOrganisation(req.GetOrganisation()); err != nil {
		return nil, err
	}
	defer d.forget(req.GetOrganisation())
	return &credentialsv1.DropOwnKeyResponse{}, d.own.Drop(ctx, req.GetOrganisation())
}

func (d dataKeys) EraseOrganisation(ctx context.Context, req *credentialsv1.EraseOrganisationRequest) (*credentialsv1.EraseOrganisationResponse, error) {
	org := req.GetOrganisation()
	if err := keys.CheckOrganisation(org); err != nil {
		return nil, err
	}
	defer d.forget(org)
	for _, erase := range []func(context.Context, string) error{d.own.Erase, d.secrets.Erase, d.ring.Erase} {
		if err := erase(ctx, org); err != nil {
			return nil, err
		}
	}
	return &credentialsv1.EraseOrganisationResponse{}, nil
}

// forget drops what a revoked key had opened.
func (b *backend) forget(org string) {
	b.ring.Forget(org)
	b.secrets.Forget(org)
}
