package api

import (
	"context"

	"google.golang.org/grpc"

	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/rpc"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// credentials passes calls on to the credentials service, which knows sessions
// only by id.
type credentials struct {
	coppicev1.UnimplementedSecretServiceServer
	coppicev1.UnimplementedAuditServiceServer
	coppicev1.UnimplementedVaultServiceServer
	*Backend
}

func passOn[Response any](ctx context.Context, c credentials, req any) (*Response, error) {
	method, _ := grpc.Method(ctx)
	response := new(Response)
	return response, c.Credentials.Invoke(rpc.OnBehalfOf(ctx, organisation(ctx)), method, req, response)
}

// sessionID takes an id as it is, since a session's secrets and records outlast it.
func (c credentials) sessionID(ctx context.Context, idOrName string) (string, error) {
	if idOrName == "" || ids.Session.Is(idOrName) {
		return idOrName, nil
	}
	session, err := c.Store.Session(ctx, organisation(ctx), idOrName)
	if err != nil {
		return "", err
	}
	return session.GetId(), nil
}

func (c credentials) resolve(ctx context.Context, scope *coppicev1.Scope) (err error) {
	if within, ok := scope.GetWithin().(*coppicev1.Scope_Session); ok {
		within.Session, err = c.sessionID(ctx, within.Session)
	}
	return err
}

func (c credentials) SetSecret(ctx context.Context, req *coppicev1.SetSecretRequest) (*coppicev1.SetSecretResponse, error) {
	if err := c.resolve(ctx, req.GetSecret().GetScope()); err != nil {
		return nil, err
	}
	return passOn[coppicev1.SetSecretResponse](ctx, c, req)
}

func (c credentials) ListSecrets(ctx context.Context, req *coppicev1.ListSecretsRequest) (*coppicev1.ListSecretsResponse, error) {
	return passOn[coppicev1.ListSecretsResponse](ctx, c, req)
}

func (c credentials) DeleteSecret(ctx context.Context, req *coppicev1.DeleteSecretRequest) (*coppicev1.DeleteSecretResponse, error) {
	if err := c.resolve(ctx, req.GetScope()); err != nil {
		return nil, err
	}
	return passOn[coppicev1.DeleteSecretResponse](ctx, c, req)
}

func (c credentials) StartSignIn(ctx context.Context, req *coppicev1.StartSignInRequest) (*coppicev1.StartSignInResponse, error) {
	if err := c.resolve(ctx, req.GetSecret().GetScope()); err != nil {
		return nil, err
	}
	return passOn[coppicev1.StartSignInResponse](ctx, c, req)
}

func (c credentials) FinishSignIn(ctx context.Context, req *coppicev1.FinishSignInRequest) (*coppicev1.FinishSignInResponse, error) {
	return passOn[coppicev1.FinishSignInResponse](ctx, c, req)
}

func (c credentials) ListAuditRecords(ctx context.Context, req *coppicev1.ListAuditRecordsRequest) (_ *coppicev1.ListAuditRecordsResponse, err error) {
	if req.Session, err = c.sessionID(ctx, req.GetSession()); err != nil {
		return nil, err
	}
	return passOn[coppicev1.ListAuditRecordsResponse](ctx, c, req)
}

func (c credentials) MigrateVault(ctx context.Context, req *coppicev1.MigrateVaultRequest) (*coppicev1.MigrateVaultResponse, error) {
	if err := operatorOnly(ctx, "the vault is"); err != nil {
		return nil, err
	}
	response, err := passOn[coppicev1.MigrateVaultResponse](ctx, c, req)
	if err != nil {
		return nil, err
	}
	bucket, err := snapshotterv1.NewSnapshotterServiceClient(c.Snapshotter).RewrapKeys(ctx, &snapshotterv1.RewrapKeysRequest{})
	response.Keys = &coppicev1.MigrationCount{
		Total: response.GetKeys().GetTotal() + bucket.GetTotal(),
		Moved: response.GetKeys().GetMoved() + bucket.GetMoved(),
	}
	return response, rpc.Wrap(err, "rewrap the keys in the bucket")
}
