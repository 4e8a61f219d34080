// Package ownkeys manages organisations' own keys (bring your own key).
//
// An own key wraps a random root key, which in turn wraps the data keys. The root key is cached in memory,
// so that an outage of the key service stops nothing and running sessions can still be stored after a
// revocation. Unwrapping the root key again at intervals detects a revocation.
package ownkeys

import (
	"context"
	"crypto/cipher"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"sync"

	"golang.org/x/sync/singleflight"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/symkey"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	"github.com/coppice/coppice/services/credentials/internal/audit"
	"github.com/coppice/coppice/services/credentials/internal/keyservice"
	"github.com/coppice/coppice/services/credentials/internal/vaults"
)

// Manager holds the own keys of all organisations. Any number may share a database.
type Manager struct {
	db        *database.DB
	settings  config.Credentials
	vaults    *vaults.Pair
	connector *keyservice.Connector
	outbox    *audit.Outbox

	caches   sync.Map // By organisation.
	fetching singleflight.Group
}

// New returns a manager. Call Run to start checking the keys.
func New(settings config.Credentials, db *database.DB, pair *vaults.Pair, connector *keyservice.Connector, outbox *audit.Outbox) *Manager {
	return &Manager{db: db, settings: settings, vaults: pair, connector: connector, outbox: outbox}
}

// ReadUsable returns an organisation's record. It fails if the organisation is deleted or its revoked key
// is forgotten.
func (m *Manager) ReadUsable(ctx context.Context, org string) (Record, error) {
	r, err := m.Read(ctx, org)
	switch {
	case err != nil:
	case r.GetErased():
		err = status.Errorf(codes.FailedPrecondition, "the organisation %s has been deleted", org)
	case r.forgotten():
		err = r.refusal()
	}
	return r, err
}

// Wrap encrypts a data key for an organisation that has its own key.
func (m *Manager) Wrap(ctx context.Context, r Record, dataKey []byte) (*storedv1.WrappedKey, error) {
	own := r.GetCurrent()
	root, err := m.root(ctx, r, own)
	if err != nil {
		return nil, err
	}
	return &storedv1.WrappedKey{RootId: own.GetId(), WrappedRoot: own.GetWrappedRoot(), Ciphertext: root.aead().Seal(nil, nil, dataKey, []byte(r.Organisation))}, nil
}

// Unwrap reverses Wrap.
func (m *Manager) Unwrap(ctx context.Context, r Record, wrapped *storedv1.WrappedKey) (_ []byte, err error) {
	var root rootKey
	switch wrapped.GetRootId() {
	case r.GetCurrent().GetId():
		root, err = m.root(ctx, r, r.GetCurrent())
	case r.GetPrevious().GetId():
		root, err = m.root(ctx, r, r.GetPrevious())
	default:
		root, err = m.unknownRoot(ctx, r, wrapped)
	}
	if err != nil {
		return nil, err
	}
	dataKey, err := root.aead().Open(nil, nil, wrapped.GetCiphertext(), []byte(r.Organisation))
	if err != nil {
		return nil, status.Errorf(codes.DataLoss, "the wrapped key of %s is damaged: restore it from a backup", r.Organisation)
	}
	return dataKey, nil
}

// root returns a root key, from the cache if possible. It fails immediately if the key is known not to
// work, because the caller may hold resources that other organisations need.
func (m *Manager) root(ctx context.Context, r Record, own *credentialsv1.OwnKey) (rootKey, error) {
	cache := m.cacheOf(r.Organisation)
	if root := cache.getRoot(own.GetId()); root != nil {
		return root, nil
	}
	if r.revoked() {
		return nil, r.refusal()
	}
	if own == r.GetCurrent() && r.GetProblem() != "" {
		return nil, errUnusable(errors.New(r.GetProblem()))
	}
	fetched, err, _ := m.fetching.Do(own.GetId(), func() (any, error) { return m.fetch(context.WithoutCancel(ctx), r.Organisation, own) })
	if err != nil {
		return nil, errUnusable(err)
	}
	cache.putRoot(fetched.(rootKey), m.keyringTTL(r))
	return fetched.(rootKey), nil
}

// unknownRoot fetches a root key that the record does not know. That happens when Redis was restored from
// a backup that is older than the bucket.
func (m *Manager) unknownRoot(ctx context.Context, r Record, wrapped *storedv1.WrappedKey) (rootKey, error) {
	const unknown = "the organisation's data is under a key of its own that the database does not know, as after a restore of an older backup"
	if r.GetCurrent() == nil {
		return nil, status.Error(codes.FailedPrecondition, unknown+": run `coppice encryption set` again")
	}
	root, err := m.fetch(ctx, r.Organisation, &credentialsv1.OwnKey{
		Id: wrapped.GetRootId(), WrappedRoot: wrapped.GetWrappedRoot(), Key: r.GetCurrent().GetKey(), CredentialsId: r.GetCurrent().GetCredentialsId(),
	})
	if err != nil {
		return nil, status.Errorf(codes.FailedPrecondition, "%s, and the current key does not open it: %v", unknown, err)
	}
	return root, nil
}

func errUnusable(why error) error {
	return status.Errorf(codes.Aborted, "the organisation's encryption key cannot be used now, since %v: see `coppice encryption show`", why)
}

// fetch asks the key service for a root key.
func (m *Manager) fetch(ctx context.Context, org string, own *credentialsv1.OwnKey) (rootKey, error) {
	key, err := m.open(ctx, org, own)
	if err != nil {
		return nil, err
	}
	return unwrapRoot(ctx, key, own)
}

func unwrapRoot(ctx context.Context, key *keyservice.Key, own *credentialsv1.OwnKey) (rootKey, error) {
	root, err := key.Unwrap(ctx, own.GetWrappedRoot())
	if err == nil && rootKey(root).id() != own.GetId() {
		return nil, keyservice.ErrInvalidResponse
	}
	return root, err
}

type rootKey []byte

func (r rootKey) id() string {
	digest := sha256.Sum256(append([]byte("coppice root key\x00"), r...))
	return hex.EncodeToString(digest[:16])
}

// aead cannot fail: a key of the wrong size would have been rejected for its id.
func (r rootKey) aead() cipher.AEAD {
	aead, _ := symkey.Key(r).AEAD()
	return aead
}
