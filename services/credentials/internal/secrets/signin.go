package secrets

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/base64"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/retry"
	"github.com/coppice/coppice/internal/rpc"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/credentials/internal/oauth"
)

// signInPrefix parts the receipts of sign-ins from those that request ids name.
const signInPrefix = "sign-in\x00"

var errSignInOver = status.Errorf(codes.NotFound, "the sign-in is unknown, or older than %v: run `coppice secret connect` again", pendingFor)

// StartSignIn stages a value that holds the client and the verifier, but no tokens yet.
func (s *Store) StartSignIn(ctx context.Context, org string, req *coppicev1.StartSignInRequest) (*coppicev1.StartSignInResponse, error) {
	secret, err := normalise(req.GetSecret())
	if err = cmp.Or(err, oauth.Check(req.GetClient())); err != nil {
		return nil, err
	}
	secret.Kind = coppicev1.SecretKind_SECRET_KIND_OAUTH
	key, err := s.ring.Key(ctx, org)
	if err != nil {
		return nil, err
	}
	// Both come of the request id, so that a repeat gets the same link.
	seed := []byte(cmp.Or(req.GetRequestId(), rand.Text()))
	state := base64.RawURLEncoding.EncodeToString(key.Digest("sign-in state", seed))
	begun := &credentialsv1.OAuthState{Client: req.GetClient(), Verifier: base64.RawURLEncoding.EncodeToString(key.Digest("sign-in verifier", seed))}

	err = untilApplied(func() error {
		r, err := s.receiptFor(ctx, org, signInPrefix+state, key, req)
		if err != nil || r.stored != "" {
			return err
		}
		valueID, err := s.stage(ctx, org, &credentialsv1.SecretValue{Oauth: begun})
		if err != nil {
			return err
		}
		txn := s.db.Begin(org, rand.Text())
		r.write(txn, secret, valueID)
		return txn.Commit(ctx)
	})
	return &coppicev1.StartSignInResponse{Url: oauth.Link(begun, state), State: state}, err
}

// FinishSignIn exchanges a code for tokens, and makes the secret.
func (s *Store) FinishSignIn(ctx context.Context, org string, req *coppicev1.FinishSignInRequest) (*coppicev1.Secret, error) {
	r := newReceipt(org, signInPrefix+req.GetState())
	if err := s.reread(ctx, r); err != nil || r.answered() {
		return r.GetSecret(), err
	}
	if r.stored == "" {
		return nil, errSignInOver
	}
	secret, valueID := r.GetSecret(), r.GetValueId()
	err := s.holding(ctx, org, valueID, func() error {
		// A code works once, so what it gives is kept even if the caller has gone.
		ctx := context.WithoutCancel(ctx)
		if err := s.reread(ctx, r); err != nil || r.answered() {
			secret = r.GetSecret()
			return err
		}
		value, err := s.exchange(ctx, org, valueID, req.GetCode())
		if err != nil {
			return err
		}
		if _, err := checkValue(secret, value.GetValue()); err != nil {
			return rpc.Wrap(err, "the provider's access token")
		}
		tokens := value.GetOauth()
		if end := tokens.GetExpireTime(); tokens.GetRefreshTime() == nil && end != nil &&
			(secret.GetExpireTime() == nil || end.AsTime().Before(secret.GetExpireTime().AsTime())) {
			secret.ExpireTime = end
		}
		secret, err = s.install(ctx, r, secret, valueID, tokens.GetRefreshTime())
		return err
	})
	return secret, err
}

// exchange returns a staged value with its tokens, which an earlier try may have got.
func (s *Store) exchange(ctx context.Context, org, valueID, code string) (*credentialsv1.SecretValue, error) {
	if state, err := s.looseState(ctx, org, valueID); state != pending {
		return nil, cmp.Or(err, errSignInOver)
	}
	value, _, err := s.newest(ctx, org, valueID)
	if err != nil || value.GetOauth().GetVerifier() == "" {
		return value, err
	}
	value, err = s.providers.Exchange(ctx, value.GetOauth(), code)
	if err != nil {
		return nil, err
	}
	return value, retry.WhileUnavailable(ctx, time.Minute, func() error { return s.putValue(ctx, org, valueID, value) })
}
