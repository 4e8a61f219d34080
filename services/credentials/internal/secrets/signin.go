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

// signInPrefix separates the receipts of sign-ins from those of other requests.
const signInPrefix = "sign-in\x00"

var errSignInExpired = status.Errorf(codes.NotFound, "the sign-in is unknown, or older than %v: run `coppice secret connect` again", pendingTTL)

// StartSignIn stages a value that holds the client and the verifier, but no tokens yet.
func (s *Store) StartSignIn(ctx context.Context, org string, req *coppicev1.StartSignInRequest) (*coppicev1.StartSignInResponse, error) {
	secret, err := normalise(req.GetSecret())
	if err = cmp.Or(err, oauth.Check(req.GetClient())); err != nil {
		return nil, err
	}
	secret.Kind = coppicev1.SecretKind_SECRET_KIND_OAUTH
	key, err := s.dataKeys.Get(ctx, org)
	if err != nil {
		return nil, err
	}
	// Derive the state and the verifier from the request id, so that a retry gets the same URL.
	seed := []byte(cmp.Or(req.GetRequestId(), rand.Text()))
	state := base64.RawURLEncoding.EncodeToString(key.MAC("sign-in state", seed))
	initial := &credentialsv1.OAuthState{Client: req.GetClient(), Verifier: base64.RawURLEncoding.EncodeToString(key.MAC("sign-in verifier", seed))}

	err = retryOnConflict(func() error {
		r, err := s.receiptFor(ctx, org, signInPrefix+state, key, req)
		if err != nil || r.stored != "" {
			return err
		}
		valueID, err := s.stage(ctx, org, &credentialsv1.SecretValue{Oauth: initial})
		if err != nil {
			return err
		}
		txn := s.db.Begin(org, rand.Text())
		r.write(txn, secret, valueID)
		return txn.Commit(ctx)
	})
	return &coppicev1.StartSignInResponse{Url: oauth.SignInURL(initial, state), State: state}, err
}

// FinishSignIn exchanges a code for tokens, and makes the secret.
func (s *Store) FinishSignIn(ctx context.Context, org string, req *coppicev1.FinishSignInRequest) (*coppicev1.Secret, error) {
	r := newReceipt(org, signInPrefix+req.GetState())
	if err := s.readReceipt(ctx, r); err != nil || r.completed() {
		return r.GetSecret(), err
	}
	if r.stored == "" {
		return nil, errSignInExpired
	}
	secret, valueID := r.GetSecret(), r.GetValueId()
	err := s.withValueLock(ctx, org, valueID, func() error {
		// A code can be exchanged only once, so store the tokens even if the caller has gone.
		ctx := context.WithoutCancel(ctx)
		if err := s.readReceipt(ctx, r); err != nil || r.completed() {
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

// exchange returns the tokens for a code. If an earlier attempt has exchanged it, they are read from the
// staged value.
func (s *Store) exchange(ctx context.Context, org, valueID, code string) (*credentialsv1.SecretValue, error) {
	if state, err := s.unreferencedState(ctx, org, valueID); state != pending {
		return nil, cmp.Or(err, errSignInExpired)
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
