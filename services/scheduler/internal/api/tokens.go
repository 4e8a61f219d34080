package api

import (
	"cmp"
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/auth"
)

const (
	sessionTokenTTL = time.Hour
	loginCodeTTL    = time.Hour
	loginTTL        = 12 * time.Hour
)

func (k keyService) CreateSessionToken(ctx context.Context, req *coppicev1.CreateSessionTokenRequest) (*coppicev1.CreateSessionTokenResponse, error) {
	session, err := k.auth.WritableSession(ctx, caller(ctx), req.GetSession())
	if err != nil {
		return nil, err
	}
	secret, r := auth.NewToken(principal(ctx).Record.GetKey(), cmp.Or(req.GetTtl().AsDuration(), sessionTokenTTL))
	r.Key.SessionId, r.Key.Role = session.GetId(), cmp.Or(req.GetRole(), coppicev1.Role_ROLE_DEVELOPER)
	if caller(ctx).GetRole() == coppicev1.Role_ROLE_ADMIN {
		// An admin may work in any user's session, and so may the token.
		r.Key.User = ""
	}
	return &coppicev1.CreateSessionTokenResponse{Key: r.GetKey(), Secret: secret}, k.Store.Keys.AddToken(ctx, r)
}

func (k keyService) CreateLogin(ctx context.Context, _ *coppicev1.CreateLoginRequest) (*coppicev1.CreateLoginResponse, error) {
	key := principal(ctx).Record.GetKey()
	if key.GetParentKeyId() != "" {
		return nil, status.Error(codes.PermissionDenied, "a login cannot create another login, or it would never end: use the key itself")
	}
	code, r := auth.NewToken(key, loginCodeTTL)
	r.Code = true
	return &coppicev1.CreateLoginResponse{Code: code, ExpireTime: r.GetKey().GetExpireTime()}, k.Store.Keys.AddToken(ctx, r)
}

func (k keyService) RedeemLogin(ctx context.Context, _ *coppicev1.RedeemLoginRequest) (*coppicev1.RedeemLoginResponse, error) {
	code := principal(ctx).Record
	parent, err := k.Store.Keys.Get(ctx, code.GetKey().GetParentKeyId())
	if err != nil {
		return nil, err
	}
	if first, err := k.Store.Keys.Remove(ctx, code); err != nil || !first || parent == nil {
		return nil, cmp.Or(err, auth.ErrUnknownKey)
	}
	secret, r := auth.NewToken(parent.GetKey(), loginTTL)
	return &coppicev1.RedeemLoginResponse{Key: r.GetKey(), Secret: secret}, k.Store.Keys.AddToken(ctx, r)
}
