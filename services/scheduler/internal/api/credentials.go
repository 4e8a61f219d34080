package api

import (
	"cmp"
	"context"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/rpc"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/audit"
	"github.com/coppice/coppice/services/scheduler/internal/auth"
)

// credentialsProxy forwards calls to the credentials service. That service knows sessions only by
// id, so names are resolved here.
type credentialsProxy struct {
	coppicev1.UnimplementedSecretServiceServer
	coppicev1.UnimplementedVaultServiceServer
	*Backend
}

// forward sends an incoming call to the credentials service.
func forward[Response any](ctx context.Context, b *Backend, req proto.Message) (*Response, error) {
	method, _ := grpc.Method(ctx)
	response := new(Response)
	return response, b.Credentials.Invoke(onBehalfOfCaller(ctx, req), method, req, response)
}

// forwardChange is forward for a change of a secret, whose audit record the credentials service writes.
func forwardChange[Response any](ctx context.Context, b *Backend, req proto.Message) (response *Response, err error) {
	err = b.AuditLog.WithOutbox(ctx, organisation(ctx), caller(ctx), func() error {
		response, err = forward[Response](ctx, b, req)
		return err
	})
	return response, err
}

// onBehalfOfCaller adds the metadata from which the credentials service learns the caller's
// organisation, and what to write in the audit log about the request.
func onBehalfOfCaller(ctx context.Context, req proto.Message) context.Context {
	method, _ := grpc.Method(ctx)
	return rpc.WithOrigin(rpc.WithOrganisation(ctx, organisation(ctx)), audit.Origin(ctx, caller(ctx), method, req))
}

// checkScope refuses a scope whose secrets the caller may not change. It replaces a session's name
// with its id.
func (c credentialsProxy) checkScope(ctx context.Context, scope *coppicev1.Scope) error {
	who := caller(ctx)
	within, ofSession := scope.GetWithin().(*coppicev1.Scope_Session)
	switch ofSession = ofSession && within.Session != ""; {
	case ofSession && !auth.IsScoped(who) && who.GetUser() == "" && ids.Session.Is(within.Session):
		// The session need not exist, since its secrets outlast it.
	case ofSession:
		session, err := c.auth.WritableSession(ctx, who, within.Session)
		if err != nil {
			return err
		}
		within.Session = session.GetId()
	case who.GetRole() == coppicev1.Role_ROLE_ADMIN:
	case scope.GetProject() != "" && scope.GetProject() == who.GetProject():
	case scope.GetUser() != "" && scope.GetUser() == who.GetUser():
	default:
		return status.Error(codes.PermissionDenied, "changing that secret takes an admin's key: this key may change only the secrets of a session, or of its own user or project")
	}
	return nil
}

func (c credentialsProxy) SetSecret(ctx context.Context, req *coppicev1.SetSecretRequest) (*coppicev1.SetSecretResponse, error) {
	if err := c.checkScope(ctx, req.GetSecret().GetScope()); err != nil {
		return nil, err
	}
	return forwardChange[coppicev1.SetSecretResponse](ctx, c.Backend, req)
}

func (c credentialsProxy) ListSecrets(ctx context.Context, req *coppicev1.ListSecretsRequest) (*coppicev1.ListSecretsResponse, error) {
	page, err := forward[coppicev1.ListSecretsResponse](ctx, c.Backend, req)
	page.Secrets = slices.DeleteFunc(page.GetSecrets(), func(secret *coppicev1.Secret) bool {
		scope, who, visible := secret.GetScope(), caller(ctx), true
		if scope.GetSession() != "" && err == nil {
			visible, err = c.canSeeSession(ctx, scope.GetSession())
		}
		return !visible || auth.IsScoped(who) && scope.GetProject() != "" && scope.GetProject() != who.GetProject()
	})
	return page, err
}

// canSeeSession is auth.CanSee for a session's id. A key that is limited to a project cannot see a
// deleted session, whose project is no longer known.
func (c credentialsProxy) canSeeSession(ctx context.Context, id string) (bool, error) {
	who := caller(ctx)
	if who.GetSessionId() != "" || !auth.IsScoped(who) {
		return cmp.Or(who.GetSessionId(), id) == id, nil
	}
	found, err := c.Store.Sessions(ctx, who.GetOrganisation(), []string{id})
	return found[id] != nil && auth.CanSee(who, id, found[id].GetProject()), err
}

func (c credentialsProxy) DeleteSecret(ctx context.Context, req *coppicev1.DeleteSecretRequest) (*coppicev1.DeleteSecretResponse, error) {
	if err := c.checkScope(ctx, req.GetScope()); err != nil {
		return nil, err
	}
	return forwardChange[coppicev1.DeleteSecretResponse](ctx, c.Backend, req)
}

func (c credentialsProxy) StartSignIn(ctx context.Context, req *coppicev1.StartSignInRequest) (*coppicev1.StartSignInResponse, error) {
	if err := c.checkScope(ctx, req.GetSecret().GetScope()); err != nil {
		return nil, err
	}
	return forward[coppicev1.StartSignInResponse](ctx, c.Backend, req)
}

func (c credentialsProxy) FinishSignIn(ctx context.Context, req *coppicev1.FinishSignInRequest) (*coppicev1.FinishSignInResponse, error) {
	return forwardChange[coppicev1.FinishSignInResponse](ctx, c.Backend, req)
}

func (c credentialsProxy) MigrateVault(ctx context.Context, req *coppicev1.MigrateVaultRequest) (*coppicev1.MigrateVaultResponse, error) {
	response, err := forward[coppicev1.MigrateVaultResponse](ctx, c.Backend, req)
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
