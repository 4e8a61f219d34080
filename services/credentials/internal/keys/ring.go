package keys

import (
	"bytes"
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"sync"

	"github.com/coppice/coppice/internal/database"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	"github.com/coppice/coppice/services/credentials/internal/vaults"
)

const recordField = "record"

var organisationsKey = database.GlobalKey("credential-organisations")

// Key protects what this service keeps of an organisation in Redis.
type Key []byte

// Digest is a keyed hash, from which data cannot be guessed.
func (k Key) Digest(purpose string, data []byte) []byte {
	mac := hmac.New(sha256.New, k)
	mac.Write([]byte(purpose + "\x00"))
	mac.Write(data)
	return mac.Sum(nil)
}

// Box encrypts, under a key of its own for each purpose. It picks the nonces.
func (k Key) Box(purpose string) (cipher.AEAD, error) {
	block, err := aes.NewCipher(k.Digest("box", []byte(purpose)))
	if err != nil {
		return nil, err
	}
	return cipher.NewGCMWithRandomNonce(block)
}

// Ring finds organisations' keys, which Redis holds wrapped. It remembers them,
// so that sessions can look up names while the vault is away.
type Ring struct {
	db      *database.DB
	wrapper *Server
	known   sync.Map
}

// NewRing returns the ring in a database.
func NewRing(db *database.DB, wrapper *Server) *Ring {
	return &Ring{db: db, wrapper: wrapper}
}

func ringKey(org string) string { return database.OrgKey(org, "credential-key") }

// Key returns an organisation's key, and makes it on first use.
func (r *Ring) Key(ctx context.Context, org string) (Key, error) {
	if _, err := r.wrapper.standing(ctx, org); err != nil {
		return nil, err
	}
	if key, ok := r.known.Load(org); ok {
		return key.(Key), nil
	}
	kept := &credentialsv1.DataKeyRecord{}
	found, err := r.db.Read(ctx, ringKey(org), recordField, kept)
	if err == nil && found == "" {
		kept, err = r.create(ctx, org)
	}
	if err != nil {
		return nil, err
	}
	key, _, err := r.wrapper.unwrap(ctx, org, kept.GetWrappedKey())
	if err != nil {
		return nil, err
	}
	r.known.Store(org, Key(key))
	return key, nil
}

// UnderOwnKey reports whether an organisation has a key of its own. It fails once that is revoked.
func (r *Ring) UnderOwnKey(ctx context.Context, org string) (bool, error) {
	standing, err := r.wrapper.standing(ctx, org)
	return err == nil && standing.GetPresent() != nil, err
}

// Forget drops an organisation's key from memory.
func (r *Ring) Forget(org string) { r.known.Delete(org) }

func (r *Ring) create(ctx context.Context, org string) (*credentialsv1.DataKeyRecord, error) {
	key := make([]byte, sha256.Size)
	rand.Read(key)
	wrapped, err := r.wrapper.WrapKey(ctx, &credentialsv1.WrapKeyRequest{Organisation: org, Key: key})
	if err != nil {
		return nil, err
	}
	if err := database.Retry(ctx, func() error { return r.db.Redis.SAdd(ctx, organisationsKey, org).Err() }); err != nil {
		return nil, err
	}
	kept := &credentialsv1.DataKeyRecord{WrappedKey: wrapped.GetWrappedKey()}
	return kept, r.db.GetOrCreate(ctx, ringKey(org), recordField, kept)
}

// Organisations lists those that have asked for their key.
func (r *Ring) Organisations(ctx context.Context) ([]string, error) {
	return r.db.Members(ctx, organisationsKey)
}

// Erase destroys the vault's key of a deleted organisation. No copy of its data keys can be
// unwrapped after that.
func (r *Ring) Erase(ctx context.Context, org string) error {
	owner, err := ownerName(org)
	if err != nil {
		return err
	}
	if err := database.Retry(ctx, func() error { return r.db.Redis.SRem(ctx, organisationsKey, org).Err() }); err != nil {
		return err
	}
	return r.wrapper.vaults.DeleteKey(ctx, owner)
}

// Migrate has an organisation's key wrapped by the present vault, or by its own key.
func (r *Ring) Migrate(ctx context.Context, org string, tally *vaults.Tally) error {
	kept := &credentialsv1.DataKeyRecord{}
	before, err := r.db.Read(ctx, ringKey(org), recordField, kept)
	if err != nil || before == "" {
		return err
	}
	rewrapped, err := r.wrapper.RewrapKey(ctx, &credentialsv1.RewrapKeyRequest{Organisation: org, WrappedKey: kept.GetWrappedKey()})
	if err != nil {
		return err
	}
	moved := !bytes.Equal(rewrapped.GetWrappedKey(), kept.GetWrappedKey())
	if moved {
		kept.WrappedKey = rewrapped.GetWrappedKey()
		txn := r.db.Begin(org, rand.Text())
		txn.Guard(ringKey(org), recordField, before)
		txn.Do("HSET", ringKey(org), recordField, txn.Encode(kept))
		if err = txn.Commit(ctx); errors.Is(err, database.ErrConflict) {
			return r.Migrate(ctx, org, tally)
		}
	}
	tally.Add(moved)
	return err
}
