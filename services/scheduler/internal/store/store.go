// Package store keeps the control plane's records in Redis.
//
// All the keys of an organisation share a hash tag, so one script can change any
// of them together, on Redis Cluster too. No caller's text is part of a key.
package store

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/record"
	"github.com/coppice/coppice/internal/rpc"
)

// patience covers a restart of Redis.
const patience = 10 * time.Second

// Store is the database.
type Store struct {
	redis   redis.UniversalClient
	watches watches
}

// Open returns a store on the Redis at url.
func Open(url string) (*Store, error) {
	options, err := redis.ParseURL(url)
	if err != nil {
		return nil, fmt.Errorf("redis.url: %w", err)
	}
	options.ContextTimeoutEnabled = true
	// The store retries by itself, for longer.
	options.MaxRetries = -1
	return &Store{redis: redis.NewClient(options)}, nil
}

// Close ends the connections to Redis.
func (s *Store) Close() error { return s.redis.Close() }

func globalKey(parts ...string) string { return "coppice:" + strings.Join(parts, ":") }

func orgKey(org string, parts ...string) string {
	return "coppice:{" + org + "}:" + strings.Join(parts, ":")
}

// try runs commands that can be repeated, until Redis is there to answer them.
// An absent key is not an error.
func try(ctx context.Context, commands func() error) error {
	return rpc.Retry(ctx, patience, func() error {
		err := commands()
		var refusal redis.Error
		switch {
		case err == nil || errors.Is(err, redis.Nil):
			return nil
		case ctx.Err() != nil:
			return status.FromContextError(ctx.Err()).Err()
		case errors.As(err, &refusal) && !redis.IsLoadingError(err):
			return status.Errorf(codes.Internal, "the database refused: %v", err)
		default:
			return status.Errorf(codes.Unavailable, "the database cannot be reached: %v", err)
		}
	})
}

// field reads a hash's field, which is empty if it is absent.
func (s *Store) field(ctx context.Context, key, name string) (value string, err error) {
	err = try(ctx, func() error {
		value, err = s.redis.HGet(ctx, key, name).Result()
		return err
	})
	return value, err
}

// read decodes a hash's field into r, and reports whether it was there.
func (s *Store) read(ctx context.Context, key, name string, r record.Record) (bool, error) {
	data, err := s.field(ctx, key, name)
	if err != nil || data == "" {
		return false, err
	}
	return true, record.Unmarshal([]byte(data), r)
}

// write encodes r into a hash's field.
func (s *Store) write(ctx context.Context, key, name string, r record.Record) error {
	data, err := record.Marshal(r)
	if err != nil {
		return err
	}
	return try(ctx, func() error { return s.redis.HSet(ctx, key, name, data).Err() })
}

func (s *Store) members(ctx context.Context, key string) (list []string, err error) {
	err = try(ctx, func() error {
		list, err = s.redis.SMembers(ctx, key).Result()
		return err
	})
	return list, err
}

// An index is a sorted set whose members order by time and end in an id.
func indexMember(at time.Time, id string) string {
	return fmt.Sprintf("%016x%s", at.UnixMicro(), id)
}

func indexedID(member string) string { return member[16:] }

// before returns up to count of an index's members, newest first, from just
// before a member or else from the end.
func (s *Store) before(ctx context.Context, index, member string, count int) (list []string, err error) {
	newest := "+"
	if member != "" {
		if !memberPattern.MatchString(member) {
			return nil, status.Error(codes.InvalidArgument, "the page token is not one that a list returned")
		}
		newest = "(" + member
	}
	err = try(ctx, func() error {
		list, err = s.redis.ZRangeArgs(ctx, redis.ZRangeArgs{
			Key: index, Start: newest, Stop: "-", ByLex: true, Rev: true, Count: int64(count),
		}).Result()
		return err
	})
	return list, err
}

var memberPattern = regexp.MustCompile(`^[0-9a-f]{16}[0-9a-z]+$`)
