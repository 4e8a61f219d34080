package database

import (
	"context"
	"crypto/rand"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/coppice/coppice/internal/rpc"
)

const (
	// lockTTL is longer than a restart of Redis. The lock of a dead holder is freed after this
	// time.
	lockTTL    = 15 * time.Second
	renewEvery = 2 * time.Second
	pollEvery  = 100 * time.Millisecond
)

// lockScript acquires or renews a lock for ARGV[2] milliseconds. Zero releases it.
var lockScript = redis.NewScript(`
if (redis.call('GET', KEYS[1]) or ARGV[1]) ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1])
redis.call('PEXPIRE', KEYS[1], ARGV[2])
return 1`)

// WithLock waits for the lock at key and holds it while do runs. A holder that cannot reach Redis
// for 15 seconds loses the lock without being told, so writes to Redis still need their guards.
func (db *DB) WithLock(ctx context.Context, key string, do func() error) error {
	holder := rand.Text()
	setLock := func(ctx context.Context, ttl time.Duration) (bool, error) {
		return Get(ctx, func() (bool, error) {
			return lockScript.Run(ctx, db.Redis, []string{key}, holder, ttl.Milliseconds()).Bool()
		})
	}
	for {
		acquired, err := setLock(ctx, lockTTL)
		if err != nil {
			return err
		}
		if acquired {
			break
		}
		if err := rpc.Sleep(ctx, pollEvery); err != nil {
			return err
		}
	}

	// Keep renewing after ctx ends, since do may still be running.
	ctx = context.WithoutCancel(ctx)
	result := make(chan error)
	go func() { result <- do() }()
	for {
		select {
		case <-time.After(renewEvery):
			_, _ = setLock(ctx, lockTTL) // The next renewal may still be in time.
		case err := <-result:
			_, _ = setLock(ctx, 0) // If this fails, the lock expires.
			return err
		}
	}
}
