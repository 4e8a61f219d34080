package database

import (
	"context"
	"errors"
	"fmt"

	"github.com/redis/go-redis/v9"
)

// layout is the version of the keys' names and types, and of every value that is not a
// record. A new key needs no new version; a change of meaning does.
const layout = "1"

// CheckLayout marks a new database with this build's layout, and refuses one with another.
func (db *DB) CheckLayout(ctx context.Context) error {
	key := GlobalKey("layout")
	found, err := Get(ctx, func() (string, error) {
		// A Redis that is full takes no write.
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
