package store

import (
	"context"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/coppice/coppice/internal/database"
)

// The last renewal of a session's lease is kept apart from its record, so that a renewal
// neither waits for an operation nor conflicts with one.

// RenewSessionLease records that a call is still keeping the session alive. It does nothing for a
// session that has no lease.
func (s *Store) RenewSessionLease(ctx context.Context, org, id string) error {
	return database.Retry(ctx, func() error {
		return s.db.Redis.ZAddXX(ctx, database.OrgKey(org, "leased"), redis.Z{Member: id, Score: float64(time.Now().UnixMilli())}).Err()
	})
}

// SessionLeases returns, for each session that has a lease, a number that every renewal changes.
func (s *Store) SessionLeases(ctx context.Context, org string) (map[string]float64, error) {
	members, err := database.Get(ctx, func() ([]redis.Z, error) {
		return s.db.Redis.ZRangeWithScores(ctx, database.OrgKey(org, "leased"), 0, -1).Result()
	})
	renewals := map[string]float64{}
	for _, member := range members {
		renewals[member.Member.(string)] = member.Score
	}
	return renewals, err
}

// indexLease adds the session to the index of leased sessions, or removes it.
func (t *Txn) indexLease(session *Session, leased bool) {
	if leased {
		t.db.Do("ZADD", t.db.Key("leased"), "NX", 0, session.GetId())
	} else if session.storedSummary.leased {
		t.db.Do("ZREM", t.db.Key("leased"), session.GetId())
	}
}
