package secrets

import (
	"cmp"
	"context"
	"crypto/cipher"
	"crypto/rand"
	"log/slog"
	"math"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/record"
	"github.com/coppice/coppice/internal/retry"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	"github.com/coppice/coppice/services/credentials/internal/vaults"
)

// OAuth tokens are the only values that change under the same name, so their copies can differ. There may
// be three: an encrypted one in Redis, until the vault accepts it; one in the current vault; and one in
// the previous vault, which is the newer if the deployment is moving back to a vault that it used before.

// newest reads the latest copy of a value, and reports whether it is the current vault's.
func (s *Store) newest(ctx context.Context, org, valueID string) (best *credentialsv1.SecretValue, inVault bool, err error) {
	if best, err = s.unsaved(ctx, org, valueID); err != nil {
		return nil, false, err
	}
	for i, vault := range s.vaults.All() {
		if best != nil && !mayBeReplaced(best) {
			break
		}
		switch value, err := s.readFrom(ctx, vault, org, valueID); {
		case status.Code(err) == codes.NotFound:
		case err != nil:
			return nil, false, err
		case best == nil || tokenOrder(value) > tokenOrder(best):
			best, inVault = value, i == 0
		}
	}
	if best == nil {
		return nil, false, status.Errorf(codes.NotFound, "the vault has no %s", vaultName(org, valueID))
	}
	return best, inVault, nil
}

func (s *Store) readFrom(ctx context.Context, vault vaults.Vault, org, valueID string) (*credentialsv1.SecretValue, error) {
	name, value := vaultName(org, valueID), &credentialsv1.SecretValue{}
	if err := vault.Get(ctx, name, value); err != nil {
		return nil, err
	}
	return s.decrypt(ctx, org, name, value)
}

// mayBeReplaced reports whether a newer copy can exist. Tokens are not refreshed before they are due.
func mayBeReplaced(value *credentialsv1.SecretValue) bool {
	state := value.GetOauth()
	return state.GetVerifier() != "" || state.GetRefreshTime() != nil && !state.GetRefreshTime().AsTime().After(time.Now())
}

// tokenOrder orders the copies of a value: each refresh plans the next for a later time.
func tokenOrder(value *credentialsv1.SecretValue) int64 {
	if value.GetOauth().GetVerifier() != "" {
		return math.MinInt64
	}
	return value.GetOauth().GetRefreshTime().AsTime().UnixNano()
}

// unsaved reads the tokens that are waiting in Redis for the vault, or returns nil.
func (s *Store) unsaved(ctx context.Context, org, valueID string) (*credentialsv1.SecretValue, error) {
	sealed := &credentialsv1.SecretValue{}
	if found, err := s.db.Read(ctx, database.OrgKey(org, unsavedKey), valueID, sealed); found == "" || err != nil {
		return nil, err
	}
	return s.decrypt(ctx, org, vaultName(org, valueID), sealed)
}

// save stores newly issued tokens. It writes to Redis and the vault in parallel, so that the tokens are
// not only in memory while one of them is slow or down. It retries until one write succeeds or the service
// stops, and reports whether the vault has the tokens.
func (s *Store) save(ctx context.Context, e entry, aead cipher.AEAD, value *credentialsv1.SecretValue) (inVault bool, err error) {
	plain, err := record.Marshal(value)
	if err != nil {
		return false, err
	}
	sealed := &credentialsv1.SecretValue{Sealed: aead.Seal(nil, nil, plain, []byte(vaultName(e.org, e.GetValueId())))}
	txn := s.db.Begin(e.org, rand.Text())
	txn.Guard(txn.Key(recordsKey), e.address, e.stored)
	txn.Do("HSET", txn.Key(unsavedKey), e.GetValueId(), txn.Encode(sealed))

	writing := context.WithoutCancel(ctx)
	stopped := retry.Do(ctx, retry.Backoff{First: jobPollInterval, Max: failedJobDelay, Multiplier: 2}, func(func()) bool {
		var redisErr error
		var both sync.WaitGroup
		both.Go(func() { redisErr = txn.Commit(writing) })
		vaultErr := s.putValue(writing, e.org, e.GetValueId(), value)
		both.Wait()
		switch {
		case vaultErr == nil:
			inVault = true
		case redisErr == nil:
			slog.Warn("new OAuth tokens wait in Redis for the vault", "organisation", e.org, "error", vaultErr)
		case status.Code(redisErr) != codes.Unavailable && status.Code(redisErr) != codes.Internal:
			err = redisErr // The secret was replaced or removed.
		default:
			slog.Warn("neither Redis nor the vault accepts new OAuth tokens: do not stop this service", "error", vaultErr)
			return true
		}
		return false
	})
	return inVault, cmp.Or(err, stopped)
}
