package store

import (
	"context"
	"crypto/rand"
	"time"

	"github.com/coppice/coppice/internal/database"
)

// PutNodeLease records, in an organisation's own shard, that a node may run the organisation's
// sandboxes for a length of time. It replaces the report while the shard with the reports is
// unreachable.
func (s *Store) PutNodeLease(ctx context.Context, org, node string, length time.Duration) error {
	return database.Retry(ctx, func() error { return s.db.Redis.Set(ctx, database.OrgKey(org, "node-lease", node), "", length).Err() })
}

// HasNodeLease reports whether the lease that PutNodeLease wrote is still valid.
func (s *Store) HasNodeLease(ctx context.Context, org, node string) (bool, error) {
	count, err := database.Get(ctx, func() (int64, error) {
		return s.db.Redis.Exists(ctx, database.OrgKey(org, "node-lease", node)).Result()
	})
	return count > 0, err
}

// HasHosted reports whether a node was ever given one of an organisation's sessions.
func (s *Store) HasHosted(ctx context.Context, org, node string) (bool, error) {
	return database.Get(ctx, func() (bool, error) { return s.db.Redis.SIsMember(ctx, database.OrgKey(org, "hosts"), node).Result() })
}

// WithKeyAccess lets a node use an organisation's data key while do runs. If this scheduler dies,
// the access ends after ttl.
func (s *Store) WithKeyAccess(ctx context.Context, org, node string, ttl time.Duration, do func() error) error {
	grant, txn := rand.Text(), s.Begin(org)
	grants := txn.db.Key("key-loans", node)
	txn.db.Do("SADD", grants, grant)
	txn.db.Do("EXPIRE", grants, int(ttl.Seconds()))
	if err := txn.Commit(ctx); err != nil {
		return err
	}
	defer func() { s.db.Redis.SRem(context.WithoutCancel(ctx), grants, grant) }()
	return do()
}

// HasKeyAccess reports whether a node may use an organisation's data key: it runs one of the
// organisation's sessions, or WithKeyAccess is in progress.
func (s *Store) HasKeyAccess(ctx context.Context, org, node string) (bool, error) {
	count, err := database.Get(ctx, func() (int64, error) {
		return s.db.Redis.Exists(ctx, database.OrgKey(org, placedList, node), database.OrgKey(org, "key-loans", node)).Result()
	})
	return count > 0, err
}
