package database

import (
	"context"
	"crypto/rand"
	"errors"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/coppice/coppice/internal/rpc"
)

// rereadAfter is how long an id is used before Redis, which may have been emptied, is asked
// again, and also how long that answer is waited for.
const rereadAfter = time.Second

type controlPlane struct {
	id   string
	read time.Time
}

// ControlPlane returns the random id of all the services that share this database, and
// creates it on first use. Backups leave it out, so a restored one is another control plane.
// While Redis is unreachable it returns the last id that it read.
func (db *DB) ControlPlane(ctx context.Context) (string, error) {
	last := db.controlPlane.Load()
	if last != nil {
		if time.Since(last.read) < rereadAfter || !db.controlPlane.CompareAndSwap(last, &controlPlane{last.id, time.Now()}) {
			return last.id, nil
		}
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, rereadAfter)
		defer cancel()
	}
	id, err := Get(ctx, func() (string, error) { return db.ensureControlPlane(ctx) })
	if err != nil && last == nil {
		return "", err
	} else if err != nil {
		id = last.id
	}
	db.controlPlane.Store(&controlPlane{id, time.Now()})
	return id, nil
}

func (db *DB) ensureControlPlane(ctx context.Context) (string, error) {
	key := GlobalKey("control-plane")
	if id, err := db.Redis.Get(ctx, key).Result(); !errors.Is(err, redis.Nil) {
		return id, err
	}
	id := rand.Text()
	if used, err := db.Redis.Exists(ctx, GlobalKey("organisations")).Result(); err != nil {
		return "", err
	} else if used == 0 {
		id = rpc.NewControlPlane + id
	}
	if err := db.Redis.SetNX(ctx, key, id, 0).Err(); err != nil {
		return "", err
	}
	return db.Redis.Get(ctx, key).Result()
}
