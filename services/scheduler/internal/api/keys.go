package api

import (
	"cmp"
	"context"
	"crypto/rand"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/apikey"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/auth"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const (
	maxKeys = 10_000
	// inactiveKeyRetention is how long a key is still listed after it expired or was revoked.
	inactiveKeyRetention = 30 * 24 * time.Hour
)

type keyService struct {
	coppicev1.UnimplementedKeyServiceServer
	*Backend
}

func (k keyService) GetCaller(ctx context.Context, _ *coppicev1.GetCallerRequest) (*coppicev1.GetCallerResponse, error) {
	return &coppicev1.GetCallerResponse{Caller: caller(ctx), ExpireTime: principal(ctx).Record.GetKey().GetExpireTime()}, nil
}

func (k keyService) CreateKey(ctx context.Context, req *coppicev1.CreateKeyRequest) (*coppicev1.CreateKeyResponse, error) {
	org, err := k.organisationNamed(ctx, req.GetOrganisation())
	if err != nil {
		return nil, err
	}
	key := &coppicev1.Key{
		Name: req.GetName(), Organisation: org.GetName(), Role: cmp.Or(req.GetRole(), coppicev1.Role_ROLE_DEVELOPER), User: req.GetUser(), Project: req.GetProject(),
	}
	if req.GetTtl() != nil {
		key.ExpireTime = timestamppb.New(time.Now().Add(req.GetTtl().AsDuration()))
	}
	if err := k.checkKeyOwner(ctx, key); err != nil {
		return nil, err
	}
	receipt, err := idempotency.Once(ctx, k.Store, organisation(ctx), req, func(_ *store.Txn, receipt *recordv1.Receipt) error {
		receipt.Salt = rand.Text()
		return k.makeRoomForKey(ctx, org.GetName())
	})
	if err != nil {
		return nil, err
	}
	// Deriving the secret gives a retry the same one, and the stored salt alone does not reveal it.
	secret := apikey.Derive(principal(ctx).Secret, receipt.GetSalt())
	r := auth.NewKeyRecord(secret, key)
	if err := k.Store.Keys.Add(ctx, r); err != nil {
		return nil, err
	}
	// The user or project may have been deleted meanwhile, and that deletion would have missed this key.
	if err := k.checkKeyOwner(ctx, key); status.Code(err) == codes.NotFound {
		return nil, cmp.Or(k.Store.Keys.Revoke(ctx, r), err)
	}
	return &coppicev1.CreateKeyResponse{Key: r.GetKey(), Secret: secret}, nil
}

func (k keyService) checkKeyOwner(ctx context.Context, key *coppicev1.Key) (err error) {
	if key.GetProject() != "" && key.GetRole() == coppicev1.Role_ROLE_ADMIN {
		return status.Error(codes.InvalidArgument, "an admin key covers the whole organisation: leave out the project, or pick another role")
	}
	if key.GetProject() != "" {
		_, err = k.project(ctx, key.GetOrganisation(), key.GetProject())
	}
	if key.GetUser() != "" && err == nil {
		_, err = k.user(ctx, key.GetOrganisation(), key.GetUser())
	}
	return err
}

// makeRoomForKey removes old inactive keys, and fails if the organisation still has too many keys.
func (k keyService) makeRoomForKey(ctx context.Context, org string) error {
	all, err := k.Store.Keys.List(ctx, org)
	left := len(all)
	for _, r := range all {
		end := cmp.Or(r.GetKey().GetRevokeTime(), r.GetKey().GetExpireTime())
		if !auth.IsActive(r.GetKey()) && !r.GetConfigured() && (left >= maxKeys || time.Since(end.AsTime()) > inactiveKeyRetention) && err == nil {
			_, err = k.Store.Keys.Remove(ctx, r)
			left--
		}
	}
	if err == nil && left >= maxKeys {
		return status.Errorf(codes.ResourceExhausted, "the organisation has %d keys, which is the limit: revoke some, or use session tokens", maxKeys)
	}
	return err
}

func (k keyService) ListKeys(ctx context.Context, req *coppicev1.ListKeysRequest) (*coppicev1.ListKeysResponse, error) {
	org, err := k.organisationNamed(ctx, req.GetOrganisation())
	if err != nil {
		return nil, err
	}
	all, err := k.Store.Keys.List(ctx, org.GetName())
	response := &coppicev1.ListKeysResponse{}
	all, response.NextPageToken = pageOf(req, all, func(r *recordv1.Key) string { return r.GetKey().GetId() })
	for _, r := range all {
		response.Keys = append(response.Keys, r.GetKey())
	}
	return response, err
}

func (k keyService) RevokeKey(ctx context.Context, req *coppicev1.RevokeKeyRequest) (*coppicev1.RevokeKeyResponse, error) {
	org, err := k.organisationNamed(ctx, req.GetOrganisation())
	if err != nil {
		return nil, err
	}
	r, err := k.Store.Keys.Get(ctx, req.GetKeyId())
	if err != nil {
		return nil, err
	}
	c, key := caller(ctx), r.GetKey()
	switch isOwn := key.GetId() == c.GetKeyId() || key.GetParentKeyId() == c.GetKeyId(); {
	case !isOwn && c.GetRole() != coppicev1.Role_ROLE_ADMIN, principal(ctx).Delegated:
		return nil, status.Error(codes.PermissionDenied, "only an admin may revoke another caller's key")
	case key.GetOrganisation() != org.GetName():
		return nil, status.Error(codes.NotFound, "there is no key with that id: list the keys to see their ids")
	}
	if err := k.keepAnOperator(ctx, org.GetName(), func(other *coppicev1.Key) bool { return other.GetId() == key.GetId() }); err != nil {
		return nil, err
	}
	return &coppicev1.RevokeKeyResponse{Key: key}, k.Store.Keys.Revoke(ctx, r)
}

// keepAnOperator refuses to revoke the operator's last admin key that does not expire.
func (b *Backend) keepAnOperator(ctx context.Context, org string, matches func(*coppicev1.Key) bool) error {
	if org != auth.OperatorOrganisation {
		return nil
	}
	all, err := b.Store.Keys.List(ctx, org)
	if err != nil || slices.ContainsFunc(all, func(r *recordv1.Key) bool {
		key := r.GetKey()
		return key.GetRole() == coppicev1.Role_ROLE_ADMIN && key.GetExpireTime() == nil && auth.IsActive(key) && !matches(key)
	}) {
		return err
	}
	return status.Error(codes.FailedPrecondition, "that would leave the operator with no admin's key that never expires: create another first")
}

// revokeAll revokes an organisation's keys that match.
func (b *Backend) revokeAll(ctx context.Context, org string, matches func(*coppicev1.Key) bool) error {
	all, err := b.Store.Keys.List(ctx, org)
	for _, r := range all {
		if matches(r.GetKey()) && err == nil {
			err = b.Store.Keys.Revoke(ctx, r)
		}
	}
	return err
}
