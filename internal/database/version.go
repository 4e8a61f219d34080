package database

import (
	"context"
	"fmt"

	"github.com/redis/go-redis/v9"
	"golang.org/x/mod/semver"
)

// OldestRedis is the version in Ubuntu 22.04. No command of a later one may be used.
const OldestRedis = "6.0"

// CheckVersion fails if a master says that it is older.
func (db *DB) CheckVersion(ctx context.Context) error {
	return db.EachMaster(ctx, func(ctx context.Context, master *redis.Client) error {
		version := master.InfoMap(ctx, "server").Item("Server", "redis_version")
		if semver.IsValid("v"+version) && semver.Compare("v"+version, "v"+OldestRedis) < 0 {
			return fmt.Errorf("the Redis at redis.url has version %s, and Coppice needs %s or later", version, OldestRedis)
		}
		return nil
	})
}
