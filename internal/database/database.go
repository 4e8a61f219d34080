// Package database wraps Redis with retries, transactions and change notifications.
//
// All the keys of an organisation share a hash tag, so one script can change them atomically, on
// Redis Cluster too. Keys never contain text supplied by a caller.
package database

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/record"
	"github.com/coppice/coppice/internal/retry"
)

// retryFor is long enough for Redis to restart.
const retryFor = 10 * time.Second

// DB is a connection pool to Redis.
type DB struct {
	// Redis is the raw client. Use it inside Retry or Get.
	Redis   redis.UniversalClient
	watches watches
	// sentinel is set in Sentinel mode, where a master can be replaced without noticing.
	sentinel     bool
	controlPlane atomic.Pointer[controlPlane]
}

// Open returns the database. It connects on first use.
func Open(settings config.Redis) (*DB, error) {
	// The library would log every failed dial. Retry reports the last one.
	logging.Disable()
	client, err := newClient(settings)
	if parse, ok := errors.AsType[*url.Error](err); ok {
		// The outer error quotes the URL, including its password.
		err = parse.Err
	}
	if err != nil {
		return nil, fmt.Errorf("redis.url: %w", err)
	}
	return &DB{Redis: client, sentinel: settings.Mode == "sentinel"}, nil
}

// newClient turns the library's retries off, since Retry replaces them.
func newClient(settings config.Redis) (redis.UniversalClient, error) {
	switch settings.Mode {
	case "sentinel":
		options, err := redis.ParseFailoverURL(settings.URL)
		if err != nil {
			return nil, err
		}
		if options.MasterName == "" {
			return nil, errors.New("with sentinels it needs ?master_name=NAME")
		}
		options.ContextTimeoutEnabled, options.MaxRetries = true, -1
		return redis.NewFailoverClient(options), nil
	case "cluster":
		options, err := redis.ParseClusterURL(settings.URL)
		if err != nil {
			return nil, err
		}
		options.ContextTimeoutEnabled, options.MaxRetries = true, -1
		// A dead master sends no redirect to its replacement, so poll the cluster's layout.
		options.ClusterStateReloadInterval = time.Second
		return redis.NewClusterClient(options), nil
	default:
		options, err := redis.ParseURL(settings.URL)
		if err != nil {
			return nil, err
		}
		options.ContextTimeoutEnabled, options.MaxRetries = true, -1
		return redis.NewClient(options), nil
	}
}

// Close ends the connections to Redis.
func (db *DB) Close() error { return db.Redis.Close() }

// GlobalKey returns a key that belongs to no organisation.
func GlobalKey(parts ...string) string { return "coppice:" + strings.Join(parts, ":") }

// OrgKey returns a key that belongs to an organisation.
func OrgKey(org string, parts ...string) string {
	return "coppice:{" + org + "}:" + strings.Join(parts, ":")
}

// Retry runs idempotent commands, and repeats them while Redis is unavailable. A missing key is not
// an error.
func Retry(ctx context.Context, commands func() error) error {
	return retry.WhileUnavailable(ctx, retryFor, func() error {
		err := commands()
		var rejection redis.Error
		switch {
		case err == nil || errors.Is(err, redis.Nil):
			return nil
		case ctx.Err() != nil:
			return status.FromContextError(ctx.Err()).Err()
		case errors.As(err, &rejection) && !isTransient(err):
			return status.Errorf(codes.Internal, "the database refused the command: %v", err)
		default:
			return status.Errorf(codes.Unavailable, "the database cannot be reached: %v", err)
		}
	})
}

// isTransient reports whether Redis refused a command because of a restart, failover or resharding.
func isTransient(err error) bool {
	return slices.ContainsFunc([]string{"LOADING", "READONLY", "MASTERDOWN", "NOREPLICAS", "CLUSTERDOWN", "TRYAGAIN", "MOVED", "ASK"},
		func(prefix string) bool { return redis.HasErrorPrefix(err, prefix) })
}

// Get is Retry for one command with a result.
func Get[T any](ctx context.Context, command func() (T, error)) (result T, err error) {
	err = Retry(ctx, func() (err error) {
		result, err = command()
		return err
	})
	return result, err
}

// Field reads a hash field. It returns "" if the field does not exist.
func (db *DB) Field(ctx context.Context, key, name string) (string, error) {
	return Get(ctx, func() (string, error) { return db.Redis.HGet(ctx, key, name).Result() })
}

// Fields is like Field for several fields, and returns their values in order.
func (db *DB) Fields(ctx context.Context, key string, names ...string) ([]string, error) {
	if len(names) == 0 {
		return nil, nil
	}
	values, err := Get(ctx, func() ([]any, error) { return db.Redis.HMGet(ctx, key, names...).Result() })
	fields := make([]string, len(values))
	for i, value := range values {
		fields[i], _ = value.(string)
	}
	return fields, err
}

// Read decodes a hash field into r. It also returns the raw value for Txn.Guard, which is "" if the
// field does not exist.
func (db *DB) Read(ctx context.Context, key, name string, r record.Record) (string, error) {
	data, err := db.Field(ctx, key, name)
	if err != nil || data == "" {
		return "", err
	}
	return data, record.Unmarshal([]byte(data), r)
}

// Write encodes r into a hash field.
func (db *DB) Write(ctx context.Context, key, name string, r record.Record) error {
	data, err := record.Marshal(r)
	if err != nil {
		return err
	}
	return Retry(ctx, func() error { return db.Redis.HSet(ctx, key, name, data).Err() })
}

// GetOrCreate stores r in a hash field unless the field exists, and then sets r to the stored
// value.
func (db *DB) GetOrCreate(ctx context.Context, key, name string, r record.Record) error {
	data, err := record.Marshal(r)
	if err != nil {
		return err
	}
	if err := Retry(ctx, func() error { return db.Redis.HSetNX(ctx, key, name, data).Err() }); err != nil {
		return err
	}
	_, err = db.Read(ctx, key, name, r)
	return err
}

// Members lists a set.
func (db *DB) Members(ctx context.Context, key string) ([]string, error) {
	return Get(ctx, func() ([]string, error) { return db.Redis.SMembers(ctx, key).Result() })
}
