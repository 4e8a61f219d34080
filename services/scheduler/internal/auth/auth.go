// Package auth decides who is calling the public API and what they may do: it checks API
// keys, roles and rate limits, and keeps a scoped key to the sessions that it may access.
package auth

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
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// OperatorOrganisation is the organisation of the bootstrap key. Its admins are the operators.
const OperatorOrganisation = "default"

const (
	// refreshInterval is how long a changed rate limit, a deleted organisation or the
	// revocation of a key with open streams can go unnoticed.
	refreshInterval = 900 * time.Millisecond
	// sessionOrganisationTTL is long because a session never changes its organisation.
	sessionOrganisationTTL = time.Hour
)

// ErrUnknownKey refuses a key that does not exist, or whose organisation was deleted.
var ErrUnknownKey = status.Error(codes.Unauthenticated, "the API key is not known here, or is a token that has expired or was revoked: check COPPICE_API_KEY")

// KeyStore finds API keys and tokens by id.
type KeyStore interface {
	GetAll(ctx context.Context, list ...string) (map[string]*recordv1.Key, error)
}

// Store is the part of store.Store that a Checker reads.
type Store interface {
	Organisation(ctx context.Context, name string) (*recordv1.Organisation, error)
	OrganisationOf(ctx context.Context, sessionID string) (string, error)
	Session(ctx context.Context, org, idOrName string) (*store.Session, error)
	SessionWithPolicies(ctx context.Context, org, idOrName string) (*store.Session, error)
}

// Checker authenticates and authorizes calls.
type Checker struct {
	store         Store
	keyStore      KeyStore
	organisations cache[organisationState]
	// keyErrors holds, for each key with open streams, why it is no longer valid, or nil.
	keyErrors            cache[error]
	sessionOrganisations cache[string]
}

// NewChecker returns a Checker. Rate limits are counted separately in each one.
func NewChecker(db Store, keys KeyStore) *Checker {
	return &Checker{
		store:                db,
		keyStore:             keys,
		organisations:        newCache[organisationState](refreshInterval),
		keyErrors:            newCache[error](refreshInterval),
		sessionOrganisations: newCache[string](sessionOrganisationTTL),
	}
}

// Principal is an authenticated caller, with the key that it presented.
type Principal struct {
	// Caller has no organisation for the platform key, until ScopeRequest sets it.
	*coppicev1.Caller
	Record *recordv1.Key
	Secret string
	// Delegated means that the platform key is calling on this key's behalf, as the edge
	// does. Secret is then empty.
	Delegated bool
}

// IsOperator reports whether the caller is an admin of the operator's organisation.
func IsOperator(c *coppicev1.Caller) bool {
	return c.GetRole() == coppicev1.Role_ROLE_ADMIN && c.GetOrganisation() == OperatorOrganisation
}

// Authenticate identifies the key in an incoming call's metadata. It accepts a key that has
// expired or was revoked, so that Authorize's refusal can be audited under that key.
func (c *Checker) Authenticate(ctx context.Context) (*Principal, error) {
	words := strings.Fields(strings.Join(metadata.ValueFromIncomingContext(ctx, "authorization"), " "))
	if len(words) != 2 || !strings.EqualFold(words[0], "Bearer") {
		return nil, status.Error(codes.Unauthenticated, "the call has no API key: set COPPICE_API_KEY, or send the metadata `authorization: Bearer KEY`")
	}
	p, digest := &Principal{Secret: words[1]}, sha256.Sum256([]byte(words[1]))
	id, onBehalfOf := apikey.ID(p.Secret), metadata.ValueFromIncomingContext(ctx, apikey.OnBehalfOfHeader)
	records, err := c.keyStore.GetAll(ctx, append([]string{id}, onBehalfOf[:min(len(onBehalfOf), 1)]...)...)
	if err != nil {
		return nil, err
	}
	if p.Record = records[id]; subtle.ConstantTimeCompare(p.Record.GetDigest(), digest[:]) == 0 {
		return nil, ErrUnknownKey
	}
	if len(onBehalfOf) > 0 && p.Record.GetKey().GetRole() == coppicev1.Role_ROLE_PLATFORM {
		p.Record, p.Secret, p.Delegated = records[onBehalfOf[0]], "", true
	}
	key := p.Record.GetKey()
	if key == nil {
		return nil, ErrUnknownKey
	}
	p.Caller = &coppicev1.Caller{
		Organisation: key.GetOrganisation(), KeyId: key.GetId(), KeyName: key.GetName(), User: key.GetUser(), Role: key.GetRole(),
		Project: key.GetProject(), SessionId: key.GetSessionId(), ParentKeyId: key.GetParentKeyId(),
	}
	return p, nil
}

// Authorize makes the checks that need no request: the key is still valid, its organisation
// is within its rate limit, and its role allows the method.
func (c *Checker) Authorize(ctx context.Context, p *Principal, method string) error {
	if err := c.checkKey(ctx, p.Record.GetKey()); err != nil {
		return err
	}
	if err := c.limitCalls(ctx, p.GetOrganisation(), method); err != nil {
		return err
	}
	return p.CheckMethod(method)
}
