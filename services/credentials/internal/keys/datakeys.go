package keys

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"sync"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/symkey"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	"github.com/coppice/coppice/services/credentials/internal/vaults"
)

const recordField = "record"

// OrganisationsKey names the Redis set of the organisations that have a data key.
var OrganisationsKey = database.GlobalKey("credential-organisations")

// DataKeys holds the key that protects each organisation's notes, receipts and encrypted secrets. Redis
// stores the keys wrapped. They are cached, so that DNS lookups keep working during a vault outage.
type DataKeys struct {
	db      *database.DB
	wrapper *Wrapper
	cache   sync.Map
}

// NewDataKeys returns the data keys in a database.
func NewDataKeys(db *database.DB, wrapper *Wrapper) *DataKeys {
	return &DataKeys{db: db, wrapper: wrapper}
}

func redisKey(org string) string { return database.OrgKey(org, "credential-key") }

// Get returns an organisation's data key, and creates it on first use.
func (d *DataKeys) Get(ctx context.Context, org string) (symkey.Key, error) {
	if _, err := d.wrapper.ownKeyRecord(ctx, org); err != nil {
		return nil, err
	}
	if key, ok := d.cache.Load(org); ok {
		return key.(symkey.Key), nil
	}
	stored := &credentialsv1.DataKeyRecord{}
	found, err := d.db.Read(ctx, redisKey(org), recordField, stored)
	if err == nil && found == "" {
		stored, err = d.create(ctx, org)
	}
	if err != nil {
		return nil, err
	}
	key, _, err := d.wrapper.unwrap(ctx, org, stored.GetWrappedKey())
	if err != nil {
		return nil, err
	}
	d.cache.Store(org, symkey.Key(key))
	return key, nil
}

// HasOwnKey reports whether an organisation has a key of its own. It fails once that is revoked.
func (d *DataKeys) HasOwnKey(ctx context.Context, org string) (bool, error) {
	record, err := d.wrapper.ownKeyRecord(ctx, org)
	return err == nil && record.GetCurrent() != nil, err
}

// Evict drops an organisation's key from memory.
func (d *DataKeys) Evict(org string) { d.cache.Delete(org) }

func (d *DataKeys) create(ctx context.Context, org string) (*credentialsv1.DataKeyRecord, error) {
	wrapped, err := d.wrapper.WrapKey(ctx, &credentialsv1.WrapKeyRequest{Organisation: org, Key: symkey.New()})
	if err != nil {
		return nil, err
	}
	if err := database.Retry(ctx, func() error { return d.db.Redis.SAdd(ctx, OrganisationsKey, org).Err() }); err != nil {
		return nil, err
	}
	stored := &credentialsv1.DataKeyRecord{WrappedKey: wrapped.GetWrappedKey()}
	return stored, d.db.GetOrCreate(ctx, redisKey(org), recordField, stored)
}

// Organisations lists the organisations that have a data key.
func (d *DataKeys) Organisations(ctx context.Context) ([]string, error) {
	return d.db.Members(ctx, OrganisationsKey)
}

// Erase destroys the vault's key of a deleted organisation. No copy of its data keys can be
// unwrapped after that.
func (d *DataKeys) Erase(ctx context.Context, org string) error {
	owner, err := ownerName(org)
	if err != nil {
		return err
	}
	if err := database.Retry(ctx, func() error { return d.db.Redis.SRem(ctx, OrganisationsKey, org).Err() }); err != nil {
		return err
	}
	return d.wrapper.vaults.DeleteKey(ctx, owner)
}

// Migrate rewraps an organisation's data key with its own key, if any, or else with the current vault.
func (d *DataKeys) Migrate(ctx context.Context, org string, tally *vaults.Tally) error {
	stored := &credentialsv1.DataKeyRecord{}
	before, err := d.db.Read(ctx, redisKey(org), recordField, stored)
	if err != nil || before == "" {
		return err
	}
	rewrapped, err := d.wrapper.RewrapKey(ctx, &credentialsv1.RewrapKeyRequest{Organisation: org, WrappedKey: stored.GetWrappedKey()})
	if err != nil {
		return err
	}
	moved := !bytes.Equal(rewrapped.GetWrappedKey(), stored.GetWrappedKey())
	if moved {
		stored.WrappedKey = rewrapped.GetWrappedKey()
		txn := d.db.Begin(org, rand.Text())
		txn.Guard(redisKey(org), recordField, before)
		txn.Do("HSET", redisKey(org), recordField, txn.Encode(stored))
		if err = txn.Commit(ctx); errors.Is(err, database.ErrConflict) {
			return d.Migrate(ctx, org, tally)
		}
	}
	tally.Add(moved)
	return err
}
