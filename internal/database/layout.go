package database

import (
	"context"
	"errors"
	"fmt"

	"github.com/redis/go-redis/v9"
)

// layout is the version of the keys' names and types, and of all values that are not versioned
// records. Adding a key needs no new version; changing a key's meaning does.
const layout = "1"

// CheckLayout writes this build's layout version to a new database, and returns an error if the
// database has a different one.
func (db *DB) CheckLayout(ctx context.Context) error {
	key := GlobalKey("layout")
	found, err := Get(ctx, func() (string, error) {
		// Read first, because a full Redis refuses every write.
		if found, err := db.Redis.Get(ctx, key).Result(); !errors.Is(err, redis.Nil) {
			return found, err
		}
		if err := db.Redis.SetNX(ctx, key, layout, 0).Err(); err != nil {
			return "", err
		}
		return db.Redis.Get(ctx, key).Result()
	})
	if err == nil && found != layout {
		err = fmt.Errorf("the Redis at redis.url has layout %.20q, and this Coppice reads %s: upgrade Coppice", found, layout)
	}
	return err
}
