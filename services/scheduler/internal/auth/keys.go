package auth

import (
	"context"
	"crypto/sha256"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/apikey"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// NewKeyRecord sets a key's id and creation time, and returns the record to store. The record
// holds only a digest of the secret.
func NewKeyRecord(secret string, key *coppicev1.Key) *recordv1.Key {
	digest := sha256.Sum256([]byte(secret))
	key.Id, key.CreateTime = apikey.ID(secret), timestamppb.Now()
	return &recordv1.Key{Key: key, Digest: digest[:]}
}

// NewToken returns a short-lived copy of a key. It expires no later than the key does.
func NewToken(parent *coppicev1.Key, ttl time.Duration) (secret string, _ *recordv1.Key) {
	token, expiry := proto.CloneOf(parent), time.Now().Add(ttl)
	token.ParentKeyId = parent.GetId()
	if token.GetExpireTime() == nil || expiry.Before(token.GetExpireTime().AsTime()) {
		token.ExpireTime = timestamppb.New(expiry)
	}
	secret = apikey.NewToken()
	return secret, NewKeyRecord(secret, token)
}

// IsActive reports whether a key has neither expired nor been revoked.
func IsActive(key *coppicev1.Key) bool {
	expired := key.GetExpireTime() != nil && time.Now().After(key.GetExpireTime().AsTime())
	return key.GetRevokeTime() == nil && !expired
}

// CheckKeyID refuses a key unless it is still valid: it and its parent key are active, and
// its organisation has not been deleted.
func (c *Checker) CheckKeyID(ctx context.Context, id string) error {
	records, err := c.keyStore.GetAll(ctx, id)
	if err != nil {
		return err
	}
	return c.checkKey(ctx, records[id].GetKey())
}

func (c *Checker) checkKey(ctx context.Context, key *coppicev1.Key) error {
	switch {
	case key == nil:
		return ErrUnknownKey
	case key.GetRevokeTime() != nil:
		return status.Errorf(codes.Unauthenticated, "the API key %s was revoked at %s: ask an admin for a new one", key.GetId(), key.GetRevokeTime().AsTime().Format(time.RFC3339))
	case !IsActive(key):
		return status.Errorf(codes.Unauthenticated, "the API key %s expired at %s: ask an admin for a new one", key.GetId(), key.GetExpireTime().AsTime().Format(time.RFC3339))
	case key.GetParentKeyId() != "":
		return c.CheckKeyID(ctx, key.GetParentKeyId())
	case key.GetRole() == coppicev1.Role_ROLE_PLATFORM:
		return nil
	}
	org, err := c.organisation(ctx, key.GetOrganisation())
	if err == nil && org.deleted {
		return ErrUnknownKey
	}
	return err
}

// WhileKeyIsValid runs a long call. If the key stops being valid meanwhile, it cancels the
// call and returns the reason.
func (c *Checker) WhileKeyIsValid(ctx context.Context, keyID string, call func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go c.watchKey(ctx, keyID, cancel)
	err := call(ctx)
	if cause := context.Cause(ctx); status.Code(cause) == codes.Unauthenticated {
		return cause
	}
	return err
}

// watchKey polls a key until ctx ends. It ignores database errors, so that open streams
// survive an outage.
func (c *Checker) watchKey(ctx context.Context, id string, cancel func(error)) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(refreshInterval):
		}
		invalid, _ := c.keyErrors.get(id, func() (invalid, err error) {
			if err = c.CheckKeyID(ctx, id); status.Code(err) == codes.Unauthenticated {
				return err, nil
			}
			return nil, err
		})
		if invalid != nil {
			cancel(invalid)
		}
	}
}
