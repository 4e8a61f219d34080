package database

import (
	"context"
	"crypto/rand"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/coppice/coppice/internal/rpc"
)

const (
	// leaseTime outlasts a restart of Redis, and is how long a dead holder is waited for.
	leaseTime  = 15 * time.Second
	renewEvery = 2 * time.Second
	askEvery   = 100 * time.Millisecond
)

// holdScript takes or renews a lease for so many milliseconds. Zero gives it up.
var holdScript = redis.NewScript(`
if (redis.call('GET', KEYS[1]) or ARGV[1]) ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1])
redis.call('PEXPIRE', KEYS[1], ARGV[2])
return 1`)

// Exclusively waits for the lease at key and holds it while do runs. A holder
// that cannot reach Redis for 15 seconds loses it unawares, so writes to Redis
// still need their guards.
func (db *DB) Exclusively(ctx context.Context, key string, do func() error) error {
	holder := rand.Text()
	hold := func(ctx context.Context, lasting time.Duration) (bool, error) {
		return Get(ctx, func() (bool, error) {
			return holdScript.Run(ctx, db.Redis, []string{key}, holder, lasting.Milliseconds()).Bool()
		})
	}
	for {
		held, err := hold(ctx, leaseTime)
		if err != nil {
			return err
		}
		if held {
			break
		}
		if err := rpc.Sleep(ctx, askEvery); err != nil {
			return err
		}
	}

	// do may see its work through after ctx has ended.
	ctx = context.WithoutCancel(ctx)
	result := make(chan error)
	go func() { result <- do() }()
	for {
		select {
		case <-time.After(renewEvery):
			_, _ = hold(ctx, leaseTime) // the next renewal may still be in time
		case err := <-result:
			_, _ = hold(ctx, 0) // or else it runs out
			return err
		}
	}
}
