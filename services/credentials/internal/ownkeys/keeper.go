// Package ownkeys keeps organisations' data keys under keys of their own.
//
// An own key wraps a random root key, and that wraps the data keys. The root key is held
// in memory, so that an outage of the key service stops nothing, and so that work can
// still be stored after a revocation. The own key is checked by unwrapping it again.
package ownkeys

import (
	"context"
	"crypto/aes"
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
	"github.com/coppice/coppice/internal/ownkey"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/credentials/internal/foreign"
	"github.com/coppice/coppice/services/credentials/internal/vaults"
)

// AuditLog makes a record part of a transaction.
type AuditLog interface {
	Stage(ctx context.Context, org string, txn *database.Txn, r *coppicev1.AuditRecord) error
}

// Keeper is the own keys of all organisations. Any number may share a database.
type Keeper struct {
	ownkey.Book
	settings config.Credentials
	vaults   *vaults.Pair
	services *foreign.Services
	audit    AuditLog

	holdings sync.Map // By organisation.
	fetching singleflight.Group
}

// New returns a keeper, which Run must run.
func New(settings config.Credentials, db *database.DB, pair *vaults.Pair, services *foreign.Services, log AuditLog) *Keeper {
	return &Keeper{Book: ownkey.Book{DB: db}, settings: settings, vaults: pair, services: services, audit: log}
}

// Usable returns an organisation's record, unless it is deleted or its key has been forgotten.
func (k *Keeper) Usable(ctx context.Context, org string) (ownkey.Record, error) {
	r, err := k.Read(ctx, org)
	switch {
	case err != nil:
	case r.GetErased():
		err = status.Errorf(codes.FailedPrecondition, "the organisation %s has been deleted", org)
	case r.Forgotten():
		err = r.Refusal()
	}
	return r, err
}

// Wrap encrypts a data key for an organisation that has its own key.
func (k *Keeper) Wrap(ctx context.Context, r ownkey.Record, dataKey []byte) (*storedv1.WrappedKey, error) {
	own := r.GetPresent()
	root, err := k.root(ctx, r, own)
	if err != nil {
		return nil, err
	}
	return &storedv1.WrappedKey{RootId: own.GetId(), WrappedRoot: own.GetWrappedRoot(), Ciphertext: root.box().Seal(nil, nil, dataKey, []byte(r.Organisation))}, nil
}

// Unwrap reverses Wrap.
func (k *Keeper) Unwrap(ctx context.Context, r ownkey.Record, wrapped *storedv1.WrappedKey) (_ []byte, err error) {
	var root rootKey
	switch wrapped.GetRootId() {
	case r.GetPresent().GetId():
		root, err = k.root(ctx, r, r.GetPresent())
	case r.GetPrevious().GetId():
		root, err = k.root(ctx, r, r.GetPrevious())
	default:
		root, err = k.strayRoot(ctx, r, wrapped)
	}
	if err != nil {
		return nil, err
	}
	dataKey, err := root.box().Open(nil, nil, wrapped.GetCiphertext(), []byte(r.Organisation))
	if err != nil {
		return nil, status.Errorf(codes.DataLoss, "the wrapped key of %s is damaged: restore it from a backup", r.Organisation)
	}
	return dataKey, nil
}

// root returns a root key, from memory if it can. A key that is known not to work is not
// waited for, since the caller may be holding what other organisations need.
func (k *Keeper) root(ctx context.Context, r ownkey.Record, own *credentialsv1.OwnKey) (rootKey, error) {
	h := k.holding(r.Organisation)
	if root := h.root(own.GetId()); root != nil {
		return root, nil
	}
	if r.Revoked() {
		return nil, r.Refusal()
	}
	if own == r.GetPresent() && r.GetProblem() != "" {
		return nil, unusable(errors.New(r.GetProblem()))
	}
	fetched, err, _ := k.fetching.Do(own.GetId(), func() (any, error) { return k.fetch(context.WithoutCancel(ctx), r.Organisation, own) })
	if err != nil {
		return nil, unusable(err)
	}
	h.hold(fetched.(rootKey), k.heldFor(r))
	return fetched.(rootKey), nil
}

// strayRoot is for a bucket that is newer than a database that came from a backup.
func (k *Keeper) strayRoot(ctx context.Context, r ownkey.Record, wrapped *storedv1.WrappedKey) (rootKey, error) {
	const stray = "the organisation's data is under a key of its own that the database does not know, as after a restore of an older backup"
	if r.GetPresent() == nil {
		return nil, status.Error(codes.FailedPrecondition, stray+": run `coppice encryption set` again")
	}
	root, err := k.fetch(ctx, r.Organisation, &credentialsv1.OwnKey{
		Id: wrapped.GetRootId(), WrappedRoot: wrapped.GetWrappedRoot(), Key: r.GetPresent().GetKey(), CredentialsId: r.GetPresent().GetCredentialsId(),
	})
	if err != nil {
		return nil, status.Errorf(codes.FailedPrecondition, "%s, and the present key does not open it: %v", stray, err)
	}
	return root, nil
}

func unusable(why error) error {
	return status.Errorf(codes.Aborted, "the organisation's encryption key cannot be used now, since %v: see `coppice encryption show`", why)
}

// fetch asks the key service for a root key.
func (k *Keeper) fetch(ctx context.Context, org string, own *credentialsv1.OwnKey) (rootKey, error) {
	key, err := k.open(ctx, org, own)
	if err != nil {
		return nil, err
	}
	return unwrapRoot(ctx, key, own)
}

func unwrapRoot(ctx context.Context, key *foreign.Key, own *credentialsv1.OwnKey) (rootKey, error) {
	root, err := key.Unwrap(ctx, own.GetWrappedRoot())
	if err == nil && rootKey(root).id() != own.GetId() {
		return nil, foreign.ErrNonsense
	}
	return root, err
}

const rootKeySize = 32

type rootKey []byte

func (r rootKey) id() string {
	digest := sha256.Sum256(append([]byte("coppice root key\x00"), r...))
	return hex.EncodeToString(digest[:16])
}

// box cannot fail: a root key has its size, or else another id.
func (r rootKey) box() cipher.AEAD {
	block, _ := aes.NewCipher(r)
	box, _ := cipher.NewGCMWithRandomNonce(block)
	return box
}
