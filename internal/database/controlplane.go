package database

import (
	"context"
	"crypto/rand"
	"errors"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/coppice/coppice/internal/rpc"
)

// idCacheTime is how long the id is cached before it is read again, in case Redis was emptied. It
// is also the timeout of that read.
const idCacheTime = time.Second

type controlPlane struct {
	id   string
	read time.Time
}

// ControlPlane returns the random id shared by all services that use this database, and creates it
// on first use. Backups omit the id, so a restored database is a different control plane. While
// Redis is unreachable, it returns the cached id.
func (db *DB) ControlPlane(ctx context.Context) (string, error) {
	last := db.controlPlane.Load()
	if last != nil {
		if time.Since(last.read) < idCacheTime || !db.controlPlane.CompareAndSwap(last, &controlPlane{last.id, time.Now()}) {
			return last.id, nil
		}
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, idCacheTime)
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
		id = rpc.FreshControlPlanePrefix + id
	}
	if err := db.Redis.SetNX(ctx, key, id, 0).Err(); err != nil {
		return "", err
	}
	return db.Redis.Get(ctx, key).Result()
}
