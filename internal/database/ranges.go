package database

import (
	"context"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"
)

// These use the older commands for ranges, since ZRANGE got its options only in Redis 6.2.

// Due returns the members of a sorted set whose scores, in milliseconds, are not after a time. A
// count of zero is no limit.
func (db *DB) Due(ctx context.Context, key string, at time.Time, count int) ([]string, error) {
	return Get(ctx, func() ([]string, error) { return db.Redis.ZRangeByScore(ctx, key, until(at, count)).Result() })
}

// DueWithScores is Due with each member's score.
func (db *DB) DueWithScores(ctx context.Context, key string, at time.Time, count int) ([]redis.Z, error) {
	return Get(ctx, func() ([]redis.Z, error) {
		return db.Redis.ZRangeByScoreWithScores(ctx, key, until(at, count)).Result()
	})
}

func until(at time.Time, count int) *redis.ZRangeBy {
	return &redis.ZRangeBy{Min: "-inf", Max: strconv.FormatInt(at.UnixMilli(), 10), Count: int64(count)}
}

// After returns the members of a sorted set that come after one, in byte order.
func (db *DB) After(ctx context.Context, key, member string, count int) ([]string, error) {
	return Get(ctx, func() ([]string, error) {
		return db.Redis.ZRangeByLex(ctx, key, &redis.ZRangeBy{Min: "(" + member, Max: "+", Count: int64(count)}).Result()
	})
}

// Before is After in reverse order. An empty member starts at the end.
func (db *DB) Before(ctx context.Context, key, member string, count int) ([]string, error) {
	last := "+"
	if member != "" {
		last = "(" + member
	}
	return Get(ctx, func() ([]string, error) {
		return db.Redis.ZRevRangeByLex(ctx, key, &redis.ZRangeBy{Min: "-", Max: last, Count: int64(count)}).Result()
	})
}
