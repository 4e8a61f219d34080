package server

import (
	"cmp"
	"context"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/rpc"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/credentials/internal/vaults"
)

const (
	defaultPageSize = 100
	maxPageSize     = 1000
)

// public implements the public calls that the scheduler has authorised and forwards.
type public struct {
	coppicev1.UnimplementedSecretServiceServer
	coppicev1.UnimplementedVaultServiceServer
	*backend
}

func organisation(ctx context.Context) (string, error) {
	org, err := rpc.IncomingOrganisation(ctx)
	return org, cmp.Or(err, database.CheckOrganisation(org))
}

func pageSize(req interface{ GetPageSize() uint32 }) int {
	return int(min(cmp.Or(req.GetPageSize(), defaultPageSize), maxPageSize))
}

func (p public) SetSecret(ctx context.Context, req *coppicev1.SetSecretRequest) (*coppicev1.SetSecretResponse, error) {
	org, err := organisation(ctx)
	if err != nil {
		return nil, err
	}
	secret, err := p.secrets.Set(ctx, org, req)
	return &coppicev1.SetSecretResponse{Secret: secret}, err
}

func (p public) ListSecrets(ctx context.Context, req *coppicev1.ListSecretsRequest) (*coppicev1.ListSecretsResponse, error) {
	org, err := organisation(ctx)
	if err != nil {
		return nil, err
	}
	return p.secrets.List(ctx, org, req.GetPageToken(), pageSize(req))
}

func (p public) DeleteSecret(ctx context.Context, req *coppicev1.DeleteSecretRequest) (*coppicev1.DeleteSecretResponse, error) {
	org, err := organisation(ctx)
	if err != nil {
		return nil, err
	}
	return &coppicev1.DeleteSecretResponse{}, p.secrets.Delete(ctx, org, req)
}

func (p public) StartSignIn(ctx context.Context, req *coppicev1.StartSignInRequest) (*coppicev1.StartSignInResponse, error) {
	org, err := organisation(ctx)
	if err != nil {
		return nil, err
	}
	return p.secrets.StartSignIn(ctx, org, req)
}

func (p public) FinishSignIn(ctx context.Context, req *coppicev1.FinishSignInRequest) (*coppicev1.FinishSignInResponse, error) {
	org, err := organisation(ctx)
	if err != nil {
		return nil, err
	}
	secret, err := p.secrets.FinishSignIn(ctx, org, req)
	return &coppicev1.FinishSignInResponse{Secret: secret}, err
}

// MigrateVault moves everything except the bucket's data keys, which the snapshotter rewraps.
func (p public) MigrateVault(ctx context.Context, _ *coppicev1.MigrateVaultRequest) (*coppicev1.MigrateVaultResponse, error) {
	var values, dataKeys vaults.Tally
	if err := p.gatewayAuthority.Migrate(ctx, &values); err != nil {
		return nil, err
	}
	if err := p.fleetAuthority.Migrate(ctx, &values); err != nil {
		return nil, err
	}
	if err := p.ownKeys.Migrate(ctx, &values); err != nil {
		return nil, err
	}
	if err := p.auditKey.Migrate(ctx, &values); err != nil {
		return nil, err
	}
	orgs, err := p.dataKeys.Organisations(ctx)
	if err != nil {
		return nil, err
	}
	for _, org := range orgs {
		if err := p.secrets.Migrate(ctx, org, &values); err != nil {
			return nil, err
		}
		if err := p.dataKeys.Migrate(ctx, org, &dataKeys); err != nil {
			return nil, err
		}
	}
	response := &coppicev1.MigrateVaultResponse{
		Vault:   p.vaults.Current.Name,
		Secrets: &coppicev1.MigrationCount{Total: values.Total, Moved: values.Moved},
		Keys:    &coppicev1.MigrationCount{Total: dataKeys.Total, Moved: dataKeys.Moved},
	}
	if p.vaults.Previous != nil {
		response.PreviousVault = p.vaults.Previous.Name
	}
	return response, nil
}
