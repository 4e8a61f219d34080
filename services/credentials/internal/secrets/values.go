package secrets

import (
	"context"
	"crypto/rand"
	"fmt"
	"time"

	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/database"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
)

// A value that no record refers to is listed in Redis as unreferenced: from before it is written to the
// vault, and until it is deleted there. So a crash can leave neither a record without its value, nor a
// value that is never deleted. These are the states of an unreferenced value.
const (
	pending  = "pending" // It is waiting for its record.
	deleting = "doomed"  // It is waiting to be deleted.

	// pendingTTL is how long a value may wait for its record, as during a sign-in.
	pendingTTL = 15 * time.Minute

	cacheSize = 4096
	cacheTTL  = time.Minute
)

func vaultName(org, valueID string) string { return "secrets/" + org + "/" + valueID }

// stage writes a pending value to the vault.
func (s *Store) stage(ctx context.Context, org string, value *credentialsv1.SecretValue) (id string, err error) {
	id = rand.Text()
	txn := s.db.Begin(org, id)
	txn.Do("HSET", txn.Key(unreferencedKey), id, pending)
	s.schedule(txn, discardJob+id, time.Now().Add(pendingTTL))
	if err := txn.Commit(ctx); err != nil {
		return "", err
	}
	return id, s.putValue(ctx, org, id, value)
}

// unmarkUnreferenced removes a value from the unreferenced ones. The transaction conflicts unless the
// value is in the given state.
func unmarkUnreferenced(txn *database.Txn, valueID, state string) {
	txn.Guard(txn.Key(unreferencedKey), valueID, state)
	txn.Do("HDEL", txn.Key(unreferencedKey), valueID)
	txn.Do("ZREM", txn.Key(jobsKey), discardJob+valueID)
}

func (s *Store) markForDeletion(txn *database.Txn, valueID string) {
	txn.Do("HSET", txn.Key(unreferencedKey), valueID, deleting)
	txn.Do("HDEL", txn.Key(unsavedKey), valueID)
	s.schedule(txn, discardJob+valueID, time.Now())
}

func (s *Store) unreferencedState(ctx context.Context, org, valueID string) (string, error) {
	return s.db.Field(ctx, database.OrgKey(org, unreferencedKey), valueID)
}

// withValueLock calls do under the lock that is needed to rewrite, copy or delete a value.
func (s *Store) withValueLock(ctx context.Context, org, valueID string, do func() error) error {
	return s.db.WithLock(ctx, database.OrgKey(org, lockKey, valueID), do)
}

// discard deletes a value from the vault, unless a record now refers to it.
func (s *Store) discard(ctx context.Context, org, valueID string) error {
	return s.withValueLock(ctx, org, valueID, func() error {
		state, err := s.unreferencedState(ctx, org, valueID)
		if err != nil || state == "" {
			return err
		}
		if state == pending {
			txn := s.db.Begin(org, rand.Text())
			txn.Guard(txn.Key(unreferencedKey), valueID, pending)
			s.markForDeletion(txn, valueID)
			if err := txn.Commit(ctx); err != nil {
				return err
			}
		}
		if err := s.vaults.Delete(ctx, vaultName(org, valueID)); err != nil {
			return err
		}
		txn := s.db.Begin(org, rand.Text())
		unmarkUnreferenced(txn, valueID, deleting)
		return txn.Commit(ctx)
	})
}

// valueVersion identifies a value that never changes, and so can be cached.
type valueVersion struct {
	org, valueID string
	refreshes    uint64
}

func (e entry) valueVersion() valueVersion {
	return valueVersion{e.org, e.GetValueId(), e.GetRefreshes()}
}

// value returns what gateways inject. Concurrent callers share one read of the vault.
func (s *Store) value(ctx context.Context, e entry) ([]byte, error) {
	valueVersion := e.valueVersion()
	if value, ok := s.cache.Get(valueVersion); ok {
		return value, nil
	}
	select {
	case result := <-s.reading.DoChan(fmt.Sprint(valueVersion), func() (any, error) {
		stored, _, err := s.newest(context.WithoutCancel(ctx), e.org, e.GetValueId())
		if err == nil {
			s.cache.Add(valueVersion, stored.GetValue())
		}
		return stored.GetValue(), err
	}):
		return result.Val.([]byte), result.Err
	case <-ctx.Done():
		return nil, status.FromContextError(ctx.Err()).Err()
	}
}
