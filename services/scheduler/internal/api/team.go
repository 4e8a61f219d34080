package api

import (
	"cmp"
	"context"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/rpc"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/auth"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// maxProjectsOrUsers limits an organisation's projects, and separately its users.
const maxProjectsOrUsers = 10_000

type teamService struct {
	coppicev1.UnimplementedTeamServiceServer
	*Backend
}

// findByName finds a project or a user in a list. err is the error from reading the list.
func findByName[Item interface{ GetName() string }](items []Item, err error, kind, name string) (found Item, _ error) {
	if i := slices.IndexFunc(items, func(item Item) bool { return item.GetName() == name }); i >= 0 {
		return items[i], err
	}
	return found, cmp.Or(err, status.Errorf(codes.NotFound, "there is no %[1]s %.80[2]q: add it with `coppice %[1]s add`, or list them with `coppice %[1]s ls`", kind, name))
}

// findOrCheckRoom is findByName, except that a missing item is an error only if the list is full.
func findOrCheckRoom[Item interface{ GetName() string }](items []Item, err error, kind, name string) (Item, error) {
	found, notFound := findByName(items, nil, kind, name)
	if notFound != nil && len(items) >= maxProjectsOrUsers {
		err = status.Errorf(codes.ResourceExhausted, "the organisation has %d %ss, which is the limit", maxProjectsOrUsers, kind)
	}
	return found, err
}

func (b *Backend) project(ctx context.Context, org, name string) (*coppicev1.Project, error) {
	all, err := b.Store.Projects(ctx, org)
	return findByName(all, err, "project", name)
}

func (b *Backend) user(ctx context.Context, org, name string) (*coppicev1.User, error) {
	all, err := b.Store.Users(ctx, org)
	return findByName(all, err, "user", name)
}

func (t teamService) SetProject(ctx context.Context, req *coppicev1.SetProjectRequest) (*coppicev1.SetProjectResponse, error) {
	org := organisation(ctx)
	_, err := idempotency.Once(ctx, t.Store, org, req, func(txn *store.Txn, _ *recordv1.Receipt) error {
		all, err := t.Store.Projects(ctx, org)
		old, err := findOrCheckRoom(all, err, "project", req.GetName())
		txn.PutProject(&coppicev1.Project{Name: req.GetName(), Quota: req.GetQuota(), CreateTime: cmp.Or(old.GetCreateTime(), timestamppb.Now())})
		return err
	})
	if err != nil {
		return nil, err
	}
	project, err := t.project(ctx, org, req.GetName())
	if err == nil {
		project.Used, err = t.Store.Used(ctx, org, req.GetName())
	}
	return &coppicev1.SetProjectResponse{Project: project}, err
}

func (t teamService) ListProjects(ctx context.Context, req *coppicev1.ListProjectsRequest) (*coppicev1.ListProjectsResponse, error) {
	c, response := caller(ctx), &coppicev1.ListProjectsResponse{}
	all, err := t.Store.Projects(ctx, c.GetOrganisation())
	all = slices.DeleteFunc(all, func(project *coppicev1.Project) bool { return auth.IsScoped(c) && project.GetName() != c.GetProject() })
	response.Projects, response.NextPageToken = pageOf(req, all, (*coppicev1.Project).GetName)
	for _, project := range response.GetProjects() {
		if err == nil {
			project.Used, err = t.Store.Used(ctx, c.GetOrganisation(), project.GetName())
		}
	}
	return response, err
}

func (t teamService) DeleteProject(ctx context.Context, req *coppicev1.DeleteProjectRequest) (*coppicev1.DeleteProjectResponse, error) {
	org, name := organisation(ctx), req.GetName()
	scope := &coppicev1.Scope{Within: &coppicev1.Scope_Project{Project: name}}
	return &coppicev1.DeleteProjectResponse{}, t.remove(ctx, req, scope, func(key *coppicev1.Key) bool { return key.GetProject() == name }, func(txn *store.Txn) error {
		txn.DeleteProject(name)
		_, err := t.project(ctx, org, name)
		return cmp.Or(err, t.checkEmpty(ctx, org, name))
	})
}

func (t teamService) SetUser(ctx context.Context, req *coppicev1.SetUserRequest) (*coppicev1.SetUserResponse, error) {
	org := organisation(ctx)
	_, err := idempotency.Once(ctx, t.Store, org, req, func(txn *store.Txn, _ *recordv1.Receipt) error {
		all, err := t.Store.Users(ctx, org)
		old, err := findOrCheckRoom(all, err, "user", req.GetName())
		txn.PutUser(&coppicev1.User{Name: req.GetName(), CreateTime: cmp.Or(old.GetCreateTime(), timestamppb.Now())})
		return err
	})
	if err != nil {
		return nil, err
	}
	user, err := t.user(ctx, org, req.GetName())
	return &coppicev1.SetUserResponse{User: user}, err
}

func (t teamService) ListUsers(ctx context.Context, req *coppicev1.ListUsersRequest) (*coppicev1.ListUsersResponse, error) {
	all, err := t.Store.Users(ctx, organisation(ctx))
	response := &coppicev1.ListUsersResponse{}
	response.Users, response.NextPageToken = pageOf(req, all, (*coppicev1.User).GetName)
	return response, err
}

func (t teamService) DeleteUser(ctx context.Context, req *coppicev1.DeleteUserRequest) (*coppicev1.DeleteUserResponse, error) {
	scope := &coppicev1.Scope{Within: &coppicev1.Scope_User{User: req.GetName()}}
	return &coppicev1.DeleteUserResponse{}, t.remove(ctx, req, scope, func(key *coppicev1.Key) bool { return key.GetUser() == req.GetName() }, func(txn *store.Txn) error {
		txn.DeleteUser(req.GetName())
		_, err := t.user(ctx, organisation(ctx), req.GetName())
		return err
	})
}

// remove deletes a project or a user, with its keys and secrets. Those are removed twice: first,
// so that after a crash a new project or user of the same name cannot inherit them, and again
// afterwards, to catch any that were created meanwhile.
func (t teamService) remove(ctx context.Context, req idempotency.Request, scope *coppicev1.Scope, ownsKey func(*coppicev1.Key) bool, plan func(*store.Txn) error) error {
	org, planned := organisation(ctx), false
	removeKeysAndSecrets := func() error {
		if err := t.revokeAll(ctx, org, ownsKey); err != nil {
			return err
		}
		return t.deleteSecrets(onBehalfOfCaller(ctx, req), scope)
	}
	_, err := idempotency.Once(ctx, t.Store, org, req, func(txn *store.Txn, _ *recordv1.Receipt) error {
		if err := cmp.Or(plan(txn), t.keepAnOperator(ctx, org, ownsKey)); err != nil {
			return err
		}
		planned = true
		return removeKeysAndSecrets()
	})
	if err != nil || !planned {
		return err
	}
	return removeKeysAndSecrets()
}

// deleteSecrets deletes every secret of a scope. ctx must come from onBehalfOfCaller.
func (t teamService) deleteSecrets(ctx context.Context, scope *coppicev1.Scope) error {
	secrets := coppicev1.NewSecretServiceClient(t.Credentials)
	for list := (&coppicev1.ListSecretsRequest{PageSize: maxPageSize}); ; {
		page, err := secrets.ListSecrets(ctx, list)
		if err != nil {
			return rpc.Wrap(err, "delete its secrets")
		}
		for _, secret := range page.GetSecrets() {
			if !proto.Equal(secret.GetScope(), scope) {
				continue
			}
			err := t.AuditLog.WithOutbox(ctx, organisation(ctx), caller(ctx), func() error {
				_, err := secrets.DeleteSecret(ctx, &coppicev1.DeleteSecretRequest{Name: secret.GetName(), Scope: scope})
				return err
			})
			if err != nil && status.Code(err) != codes.NotFound {
				return rpc.Wrap(err, "delete its secrets")
			}
		}
		if list.PageToken = page.GetNextPageToken(); list.GetPageToken() == "" {
			return nil
		}
	}
}
