package store

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/rpc"
)

// A fleet's schedulers are upgraded one at a time, and those of the last release cannot read the
// current layout. So while any of them runs, templates stay in the old layout, and upgraded
// schedulers read them there but do not change them.

// migratingKey exists from just before the layout's version changes until every record is migrated.
var migratingKey = database.GlobalKey("migrating")

const (
	// oldLeaseGap is how long a running scheduler may be without a lease, after an outage of Redis.
	oldLeaseGap = 3 * time.Second
	// migrationWait is how long a call waits for the migration. It outlasts an upgrade of one machine.
	migrationWait       = 20 * time.Second
	migrationPoll       = 250 * time.Millisecond
	migrationRetryDelay = time.Second
)

var errOldScheduler = errors.New("a scheduler of the previous release is running")

// Migrate brings the database to the current layout, and returns when that is done or ctx ends.
// Every scheduler runs it, so any of them finishes a migration that another has begun.
func (s *Store) Migrate(ctx context.Context) {
	var logged string
	for err := s.migrate(ctx); err != nil && ctx.Err() == nil; err = s.migrate(ctx) {
		if err.Error() != logged {
			logged = err.Error()
			slog.Info("the database cannot be migrated yet", "reason", logged)
		}
		_ = rpc.Sleep(ctx, migrationRetryDelay)
	}
}

func (s *Store) migrate(ctx context.Context) error {
	if done, err := s.isMigrated(ctx); done || err != nil {
		return err
	}
	if err := s.checkNoOldScheduler(ctx); err != nil {
		return err
	}
	if err := database.Retry(ctx, func() error { return s.db.Redis.Set(ctx, migratingKey, "", 0).Err() }); err != nil {
		return err
	}
	if err := s.db.UpgradeLayout(ctx); err != nil {
		return err
	}
	// No old scheduler can start from now on, but the first check may have missed one that runs.
	if err := rpc.Sleep(ctx, oldLeaseGap); err != nil {
		return err
	}
	if err := s.checkNoOldScheduler(ctx); err != nil {
		return err
	}

	orgs, err := s.Organisations(ctx)
	if err != nil {
		return err
	}
	for _, org := range orgs {
		if err := s.migrateTemplates(ctx, org); err != nil {
			return rpc.Wrap(err, "organisation "+org)
		}
	}
	if err := s.IndexNodes(ctx); err != nil {
		return err
	}
	if err := database.Retry(ctx, func() error { return s.db.Redis.Del(ctx, migratingKey).Err() }); err != nil {
		return err
	}
	s.migrated.Store(true)
	slog.Info("migrated the database", "layout", database.Layout)
	return nil
}

// checkNoOldScheduler looks at the schedulers' leases, each of which names its scheduler's layout.
func (s *Store) checkNoOldScheduler(ctx context.Context) error {
	var found atomic.Bool
	err := database.Retry(ctx, func() error {
		return s.db.EachMaster(ctx, func(ctx context.Context, master *redis.Client) error {
			scan := master.Scan(ctx, 0, database.GlobalKey("scheduler", "*"), keysPerScan).Iterator()
			for key := range scan.Vals(ctx) {
				layout, err := s.db.Redis.Get(ctx, key).Result()
				if err == nil && layout != database.Layout {
					found.Store(true)
					break
				} else if err != nil && !errors.Is(err, redis.Nil) {
					return err
				}
			}
			return scan.Err()
		})
	})
	if found.Load() {
		return errOldScheduler
	}
	return err
}

func (s *Store) isMigrated(ctx context.Context) (bool, error) {
	if s.migrated.Load() {
		return true, nil
	}
	// The layout is read first, because migratingKey is written before it.
	if old, err := s.db.HasPreviousLayout(ctx); old || err != nil {
		return false, err
	}
	migrating, err := database.Get(ctx, func() (int64, error) { return s.db.Redis.Exists(ctx, migratingKey).Result() })
	if migrating > 0 || err != nil {
		return false, err
	}
	s.migrated.Store(true)
	return true, nil
}

// AwaitMigration returns once templates may be changed. It gives up after some seconds, since the
// upgrade of a fleet can take any time.
func (s *Store) AwaitMigration(ctx context.Context) error {
	for deadline := time.Now().Add(migrationWait); time.Now().Before(deadline); {
		if done, err := s.isMigrated(ctx); done || err != nil {
			return err
		}
		if err := rpc.Sleep(ctx, migrationPoll); err != nil {
			return err
		}
	}
	return status.Error(codes.Unavailable, "Coppice is being upgraded, and templates cannot be changed until every control host runs the new release: try again then")
}
