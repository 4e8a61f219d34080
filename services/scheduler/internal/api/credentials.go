package api

import (
	"context"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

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

func passOn[Response any](ctx context.Context, b *Backend, req any) (*Response, error) {
	method, _ := grpc.Method(ctx)
	response := new(Response)
	return response, b.Credentials.Invoke(rpc.WithOrigin(rpc.WithOrganisation(ctx, organisation(ctx)), origin(ctx)), method, req, response)
}

// sessionID takes an id as it is, since a session's secrets and records outlast it.
func (b *Backend) sessionID(ctx context.Context, idOrName string) (string, error) {
	if idOrName == "" || ids.Session.Is(idOrName) {
		return idOrName, nil
	}
	session, err := b.Store.Session(ctx, organisation(ctx), idOrName)
	if err != nil {
		return "", err
	}
	return session.GetId(), nil
}

// resolve refuses a scope whose secrets the caller may not change, and puts a session's id for its name.
func (c credentials) resolve(ctx context.Context, scope *coppicev1.Scope) (err error) {
	who := caller(ctx)
	within, ofSession := scope.GetWithin().(*coppicev1.Scope_Session)
	switch ofSession = ofSession && within.Session != ""; {
	case ofSession && (isConfined(who) || who.GetUser() != ""):
		within.Session, err = c.reach(ctx, within.Session, true)
	case ofSession:
		within.Session, err = c.sessionID(ctx, within.Session)
	case who.GetRole() == coppicev1.Role_ROLE_ADMIN:
	case scope.GetProject() != "" && scope.GetProject() == who.GetProject():
	case scope.GetUser() != "" && scope.GetUser() == who.GetUser():
	default:
		err = status.Error(codes.PermissionDenied, "that secret takes an admin's key: this one may change only those of a session, and of its own user or project")
	}
	return err
}

func (c credentials) SetSecret(ctx context.Context, req *coppicev1.SetSecretRequest) (*coppicev1.SetSecretResponse, error) {
	if err := c.resolve(ctx, req.GetSecret().GetScope()); err != nil {
		return nil, err
	}
	return passOn[coppicev1.SetSecretResponse](ctx, c.Backend, req)
}

func (c credentials) ListSecrets(ctx context.Context, req *coppicev1.ListSecretsRequest) (*coppicev1.ListSecretsResponse, error) {
	page, err := passOn[coppicev1.ListSecretsResponse](ctx, c.Backend, req)
	page.Secrets = slices.DeleteFunc(page.GetSecrets(), func(secret *coppicev1.Secret) bool {
		scope, who, seen := secret.GetScope(), caller(ctx), true
		if scope.GetSession() != "" && err == nil {
			seen, err = c.sees(ctx, scope.GetSession())
		}
		return !seen || isConfined(who) && scope.GetProject() != "" && scope.GetProject() != who.GetProject()
	})
	return page, err
}

func (c credentials) DeleteSecret(ctx context.Context, req *coppicev1.DeleteSecretRequest) (*coppicev1.DeleteSecretResponse, error) {
	if err := c.resolve(ctx, req.GetScope()); err != nil {
		return nil, err
	}
	return passOn[coppicev1.DeleteSecretResponse](ctx, c.Backend, req)
}

func (c credentials) StartSignIn(ctx context.Context, req *coppicev1.StartSignInRequest) (*coppicev1.StartSignInResponse, error) {
	if err := c.resolve(ctx, req.GetSecret().GetScope()); err != nil {
		return nil, err
	}
	return passOn[coppicev1.StartSignInResponse](ctx, c.Backend, req)
}

func (c credentials) FinishSignIn(ctx context.Context, req *coppicev1.FinishSignInRequest) (*coppicev1.FinishSignInResponse, error) {
	return passOn[coppicev1.FinishSignInResponse](ctx, c.Backend, req)
}

func (c credentials) MigrateVault(ctx context.Context, req *coppicev1.MigrateVaultRequest) (*coppicev1.MigrateVaultResponse, error) {
	response, err := passOn[coppicev1.MigrateVaultResponse](ctx, c.Backend, req)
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
