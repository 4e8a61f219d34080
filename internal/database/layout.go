package database

import (
	"context"
	"errors"
	"fmt"

	"github.com/redis/go-redis/v9"
)

const (
	// Layout is the version of the keys' names and types, and of all values that are not versioned
	// records. Adding a key needs no new version; changing a key's meaning does.
	Layout = "2"
	// previousLayout is still read. The schedulers migrate it.
	previousLayout = "1"
)

var layoutKey = GlobalKey("layout")

// CheckLayout writes this build's layout version to a new database, and returns an error if the
// database has one that this build cannot read.
func (db *DB) CheckLayout(ctx context.Context) error {
	found, err := Get(ctx, func() (string, error) {
		// Read first, because a full Redis refuses every write.
		if found, err := db.Redis.Get(ctx, layoutKey).Result(); !errors.Is(err, redis.Nil) {
			return found, err
		}
		if err := db.Redis.SetNX(ctx, layoutKey, Layout, 0).Err(); err != nil {
			return "", err
		}
		return db.Redis.Get(ctx, layoutKey).Result()
	})
	if err == nil && found != Layout && found != previousLayout {
		err = fmt.Errorf("the Redis at redis.url has layout %.20q, and this Coppice reads %s: upgrade Coppice", found, Layout)
	}
	if err != nil {
		return err
	}
	return db.CheckVersion(ctx)
}

// HasPreviousLayout reports whether the database is still marked with the previous layout.
func (db *DB) HasPreviousLayout(ctx context.Context) (bool, error) {
	found, err := Get(ctx, func() (string, error) { return db.Redis.Get(ctx, layoutKey).Result() })
	return found == previousLayout, err
}

// UpgradeLayout marks the database with this build's layout. Earlier releases then refuse to start on it.
func (db *DB) UpgradeLayout(ctx context.Context) error {
	return Retry(ctx, func() error { return db.Redis.Set(ctx, layoutKey, Layout, 0).Err() })
}
