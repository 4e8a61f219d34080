package audit

import (
	"context"
	"crypto/rand"
	"log/slog"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/symkey"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	"github.com/coppice/coppice/services/credentials/internal/keyring"
	"github.com/coppice/coppice/services/credentials/internal/vaults"
)

const (
	// keyFolder is the vault's folder of audit keys. Redis stores only a name within it, so
	// whoever can write to Redis cannot substitute a value that they know.
	keyFolder = "audit-key"

	// A secret cannot be revoked without an audit record, and so without the key. The kernel's
	// keyring keeps a copy, so that revoking still works after a restart during a vault outage.
	keyringLifetime, keyringRenewal = 10 * time.Minute, time.Minute

	loadRetryDelay = 5 * time.Second
	cleanupTimeout = 10 * time.Second
)

var chosenKey = database.GlobalKey("audit-key")

// KeyStore holds the deployment's audit key, and creates it on first use.
//
// The key is a secret in the vault, not a wrapped data key: nodes can unwrap the operator's
// data keys, and an organisation can revoke its own, which must not make its log unreadable.
type KeyStore struct {
	DB     *database.DB
	Vaults *vaults.Pair
	cached atomic.Pointer[namedKey]
	// creating keeps this service's callers from each putting a key of their own in the vault.
	creating *semaphore.Weighted
}

// NewKeyStore returns the store of the key that is in a pair of vaults.
func NewKeyStore(db *database.DB, pair *vaults.Pair) *KeyStore {
	return &KeyStore{DB: db, Vaults: pair, creating: semaphore.NewWeighted(1)}
}

type namedKey struct {
	name string
	key  symkey.Key
}

// Run loads the key before it is needed, and renews the keyring's copy until ctx ends.
func (k *KeyStore) Run(ctx context.Context) {
	for warned := false; ; warned = true {
		_, err := k.Get(ctx)
		if err == nil || rpc.Sleep(ctx, loadRetryDelay) != nil {
			break
		}
		if !warned {
			slog.Warn("could not load the audit log's key", "error", err)
		}
	}
	for rpc.Sleep(ctx, keyringRenewal) == nil {
		k.copyToKeyring()
	}
}

// Get returns the key.
func (k *KeyStore) Get(ctx context.Context) (symkey.Key, error) {
	if cached := k.cached.Load(); cached != nil {
		return cached.key, nil
	}
	name, err := k.choose(ctx)
	value := &credentialsv1.AuditKeyValue{}
	if err == nil {
		err = k.Vaults.Get(ctx, name, value)
	}
	if err == nil {
		k.Vaults.TrySaveChoice(ctx, name)
	}
	if code := status.Code(err); code == codes.Unavailable || code == codes.DeadlineExceeded {
		if value.Key = keyring.Get(keyringName(name), symkey.Size); value.GetKey() != nil {
			err = nil
		}
	}
	if err != nil {
		return nil, explainNotFound(err)
	}
	k.cached.Store(&namedKey{name, value.GetKey()})
	k.copyToKeyring()
	return value.GetKey(), nil
}

func keyringName(name string) string { return "coppice-" + name }

func (k *KeyStore) copyToKeyring() {
	if cached := k.cached.Load(); cached != nil {
		// Where the keyring is not available, a restarted service has to wait for the vault.
		_ = keyring.Put(keyringName(cached.name), cached.key, keyringLifetime)
	}
}

func explainNotFound(err error) error {
	if status.Code(err) == codes.NotFound {
		return status.Error(codes.FailedPrecondition, "the audit log's key is not in the vault: "+
			"name the vault that has it in credentials.previous_vault and run `coppice vault migrate`")
	}
	return err
}

// choose returns the key's name in the vault. A key that is already there is preferred, so that the
// key survives the loss of Redis.
func (k *KeyStore) choose(ctx context.Context) (string, error) {
	const recordField, prefix = "record", keyFolder + "/"
	chosen := &credentialsv1.AuditKeyRecord{}
	if found, err := k.DB.Read(ctx, chosenKey, recordField, chosen); found != "" || err != nil {
		return prefix + chosen.GetId(), err
	}
	if err := k.creating.Acquire(ctx, 1); err != nil {
		return "", status.FromContextError(err).Err()
	}
	defer k.creating.Release(1)
	names, err := k.Vaults.Candidates(ctx, keyFolder)
	if err == nil && len(names) == 0 {
		names = []string{prefix + rand.Text()}
		err = k.Vaults.Put(ctx, names[0], &credentialsv1.AuditKeyValue{Key: symkey.New()})
	}
	if err != nil {
		return "", err
	}
	proposed := names[0]
	chosen.Id = strings.TrimPrefix(proposed, prefix)
	if err := k.DB.GetOrCreate(ctx, chosenKey, recordField, chosen); err != nil || prefix+chosen.GetId() == proposed {
		return proposed, err
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupTimeout)
	defer cancel()
	return prefix + chosen.GetId(), k.Vaults.Delete(ctx, proposed)
}

// Migrate copies the key to the current vault.
func (k *KeyStore) Migrate(ctx context.Context, tally *vaults.Tally) error {
	name, err := k.choose(ctx)
	if err != nil {
		return err
	}
	return explainNotFound(k.Vaults.CopyChosen(ctx, name, tally))
}
