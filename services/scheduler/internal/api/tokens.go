package api

import (
	"cmp"
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/apikey"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	sessionTokenTTL = time.Hour
	codeTTL         = time.Hour
	loginTTL        = 12 * time.Hour
)

// newToken is a short-lived copy of a key, which does not outlast it.
func newToken(parent *coppicev1.Key, ttl time.Duration) (secret string, _ *recordv1.Key) {
	token, end := proto.CloneOf(parent), time.Now().Add(ttl)
	if token.ParentKeyId = parent.GetId(); token.GetExpireTime() == nil || end.Before(token.GetExpireTime().AsTime()) {
		token.ExpireTime = timestamppb.New(end)
	}
	secret = apikey.NewToken()
	return secret, keyRecord(secret, token)
}

func (k keys) CreateSessionToken(ctx context.Context, req *coppicev1.CreateSessionTokenRequest) (*coppicev1.CreateSessionTokenResponse, error) {
	id, err := k.reach(ctx, req.GetSession(), true)
	if err != nil {
		return nil, err
	}
	secret, r := newToken(credentialOf(ctx).record.GetKey(), cmp.Or(req.GetTtl().AsDuration(), sessionTokenTTL))
	r.Key.SessionId, r.Key.Role = id, cmp.Or(req.GetRole(), coppicev1.Role_ROLE_DEVELOPER)
	if caller(ctx).GetRole() == coppicev1.Role_ROLE_ADMIN {
		// An admin may work in any user's session, and so may the token.
		r.Key.User = ""
	}
	return &coppicev1.CreateSessionTokenResponse{Key: r.GetKey(), Secret: secret}, k.Store.AddToken(ctx, r)
}

func (k keys) CreateLogin(ctx context.Context, _ *coppicev1.CreateLoginRequest) (*coppicev1.CreateLoginResponse, error) {
	key := credentialOf(ctx).record.GetKey()
	if key.GetParentKeyId() != "" {
		return nil, errLoginOfLogin
	}
	code, r := newToken(key, codeTTL)
	r.Code = true
	return &coppicev1.CreateLoginResponse{Code: code, ExpireTime: r.GetKey().GetExpireTime()}, k.Store.AddToken(ctx, r)
}

func (k keys) RedeemLogin(ctx context.Context, _ *coppicev1.RedeemLoginRequest) (*coppicev1.RedeemLoginResponse, error) {
	code := credentialOf(ctx).record
	parent, err := k.Store.Key(ctx, code.GetKey().GetParentKeyId())
	if err != nil {
		return nil, err
	}
	if first, err := k.Store.RemoveKey(ctx, code); err != nil || !first || parent == nil {
		return nil, cmp.Or(err, errUnknownKey)
	}
	secret, r := newToken(parent.GetKey(), loginTTL)
	return &coppicev1.RedeemLoginResponse{Key: r.GetKey(), Secret: secret}, k.Store.AddToken(ctx, r)
}

var errLoginOfLogin = status.Error(codes.PermissionDenied, "a login cannot make another, or it would never end: use the key itself")
