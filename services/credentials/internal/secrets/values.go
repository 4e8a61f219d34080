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

// A value is announced in Redis before it is written to the vault, and stays
// announced until it is deleted there. So a crash leaves neither a record
// without its value nor a value that nobody will delete.
const (
	pending = "pending"
	doomed  = "doomed"
	// pendingFor is how long a value may wait for its record, as a sign-in's does.
	pendingFor = 15 * time.Minute

	cachedValues = 4096
	cachedFor    = time.Minute
)

func vaultName(org, valueID string) string { return "secrets/" + org + "/" + valueID }

// stage writes a value that no record names yet.
func (s *Store) stage(ctx context.Context, org string, value *credentialsv1.SecretValue) (id string, err error) {
	id = rand.Text()
	txn := s.db.Begin(org, id)
	txn.Do("HSET", txn.Key(looseKey), id, pending)
	schedule(txn, discardChore+id, time.Now().Add(pendingFor))
	if err := txn.Commit(ctx); err != nil {
		return "", err
	}
	return id, s.putValue(ctx, org, id, value)
}

// forget ends a value's time as a loose one, if it is in that state.
func forget(txn *database.Txn, valueID, state string) {
	txn.Guard(txn.Key(looseKey), valueID, state)
	txn.Do("HDEL", txn.Key(looseKey), valueID)
	txn.Do("ZREM", txn.Key(choresKey), discardChore+valueID)
}

func doom(txn *database.Txn, valueID string) {
	txn.Do("HSET", txn.Key(looseKey), valueID, doomed)
	txn.Do("HDEL", txn.Key(unsavedKey), valueID)
	schedule(txn, discardChore+valueID, time.Now())
}

func (s *Store) looseState(ctx context.Context, org, valueID string) (string, error) {
	return s.db.Field(ctx, database.OrgKey(org, looseKey), valueID)
}

// holding runs do as the only one who may rewrite, copy or delete a value.
func (s *Store) holding(ctx context.Context, org, valueID string, do func() error) error {
	return s.db.WithLock(ctx, database.OrgKey(org, leaseKey, valueID), do)
}

// discard deletes a value from the vault, unless a record has taken it after all.
func (s *Store) discard(ctx context.Context, org, valueID string) error {
	return s.holding(ctx, org, valueID, func() error {
		state, err := s.looseState(ctx, org, valueID)
		if err != nil || state == "" {
			return err
		}
		if state == pending {
			txn := s.db.Begin(org, rand.Text())
			txn.Guard(txn.Key(looseKey), valueID, pending)
			doom(txn, valueID)
			if err := txn.Commit(ctx); err != nil {
				return err
			}
		}
		if err := s.vaults.Delete(ctx, vaultName(org, valueID)); err != nil {
			return err
		}
		txn := s.db.Begin(org, rand.Text())
		forget(txn, valueID, doomed)
		return txn.Commit(ctx)
	})
}

// edition names one value for good.
type edition struct {
	org, valueID string
	refreshes    uint64
}

func (e entry) edition() edition { return edition{e.org, e.GetValueId(), e.GetRefreshes()} }

// value reads what gateways are given, once for all the sessions that ask together.
func (s *Store) value(ctx context.Context, e entry) ([]byte, error) {
	edition := e.edition()
	if value, ok := s.cache.Get(edition); ok {
		return value, nil
	}
	select {
	case result := <-s.reading.DoChan(fmt.Sprint(edition), func() (any, error) {
		kept, _, err := s.newest(context.WithoutCancel(ctx), e.org, e.GetValueId())
		if err == nil {
			s.cache.Add(edition, kept.GetValue())
		}
		return kept.GetValue(), err
	}):
		return result.Val.([]byte), result.Err
	case <-ctx.Done():
		return nil, status.FromContextError(ctx.Err()).Err()
	}
}
