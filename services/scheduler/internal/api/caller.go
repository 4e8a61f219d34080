package api

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/apikey"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// FirstOrganisation is that of the bootstrap key, and so the operator's.
const FirstOrganisation = "default"

// credential is a call's key, once it has been checked.
type credential struct {
	caller *coppicev1.Caller
	record *recordv1.Key
	secret string
	// lent says that the edge calls in the key's name, and has not its secret.
	lent bool
}

type credentialKey struct{}

// credentialOf is nil for the health check.
func credentialOf(ctx context.Context) *credential {
	c, _ := ctx.Value(credentialKey{}).(*credential)
	return c
}

// caller is nil for the health check. The platform's key has an organisation once
// its request has named a session.
func caller(ctx context.Context) *coppicev1.Caller {
	if c := credentialOf(ctx); c != nil {
		return c.caller
	}
	return nil
}

// organisation is the caller's.
func organisation(ctx context.Context) string { return caller(ctx).GetOrganisation() }

func isOperator(c *coppicev1.Caller) bool {
	return c.GetRole() == coppicev1.Role_ROLE_ADMIN && c.GetOrganisation() == FirstOrganisation
}

var errUnknownKey = status.Error(codes.Unauthenticated, "the API key is not known here, or is a token that has ended: check COPPICE_API_KEY")

func (b *Backend) authenticate(ctx context.Context) (*credential, error) {
	words := strings.Fields(strings.Join(metadata.ValueFromIncomingContext(ctx, "authorization"), " "))
	if len(words) != 2 || !strings.EqualFold(words[0], "Bearer") {
		return nil, status.Error(codes.Unauthenticated, "the call has no API key: set COPPICE_API_KEY, or send the metadata `authorization: Bearer KEY`")
	}
	c, digest := &credential{secret: words[1]}, sha256.Sum256([]byte(words[1]))
	var err error
	if c.record, err = b.Store.Key(ctx, apikey.ID(c.secret)); err != nil {
		return nil, err
	}
	if subtle.ConstantTimeCompare(c.record.GetDigest(), digest[:]) == 0 {
		return nil, errUnknownKey
	}
	if lender := metadata.ValueFromIncomingContext(ctx, apikey.OnBehalfOfHeader); len(lender) > 0 && c.record.GetKey().GetRole() == coppicev1.Role_ROLE_PLATFORM {
		if c.record, err = b.Store.Key(ctx, lender[0]); err != nil {
			return nil, err
		}
		c.secret, c.lent = "", true
	}
	key := c.record.GetKey()
	c.caller = &coppicev1.Caller{
		Organisation: key.GetOrganisation(), KeyId: key.GetId(), KeyName: key.GetName(), User: key.GetUser(), Role: key.GetRole(),
		Project: key.GetProject(), SessionId: key.GetSessionId(), ParentKeyId: key.GetParentKeyId(),
	}
	if key == nil {
		return nil, errUnknownKey
	}
	return c, nil
}

// checkLive refuses a key that has ended, or whose parent or organisation has.
func (b *Backend) checkLive(ctx context.Context, key *coppicev1.Key) error {
	switch {
	case key == nil:
		return errUnknownKey
	case key.GetRevokeTime() != nil:
		return status.Errorf(codes.Unauthenticated, "the API key %s was revoked at %s: ask an admin for another", key.GetId(), key.GetRevokeTime().AsTime().Format(time.RFC3339))
	case hasEnded(key):
		return status.Errorf(codes.Unauthenticated, "the API key %s expired at %s: ask an admin for another", key.GetId(), key.GetExpireTime().AsTime().Format(time.RFC3339))
	case key.GetParentKeyId() != "":
		return b.checkLiveByID(ctx, key.GetParentKeyId())
	case key.GetRole() == coppicev1.Role_ROLE_PLATFORM:
		return nil
	}
	org, err := b.tenant(ctx, key.GetOrganisation())
	if err == nil && org.gone {
		return errUnknownKey
	}
	return err
}

func (b *Backend) checkLiveByID(ctx context.Context, id string) error {
	r, err := b.Store.Key(ctx, id)
	if err != nil {
		return err
	}
	return b.checkLive(ctx, r.GetKey())
}

func hasEnded(key *coppicev1.Key) bool {
	return key.GetRevokeTime() != nil || key.GetExpireTime() != nil && time.Now().After(key.GetExpireTime().AsTime())
}
