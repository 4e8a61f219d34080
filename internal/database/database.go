// Package database is Redis as the services use it: with retries, transactions
// and notices of change.
//
// All the keys of an organisation share a hash tag, so one script can change any
// of them together, on Redis Cluster too. No caller's text is part of a key.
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
	"github.com/coppice/coppice/internal/rpc"
)

// patience covers a restart of Redis.
const patience = 10 * time.Second

// DB is the database.
type DB struct {
	// Redis is for commands inside Try.
	Redis   redis.UniversalClient
	watches watches
	// sentinel says that a master can be replaced without knowing it.
	sentinel     bool
	controlPlane atomic.Pointer[controlPlane]
}

// Open returns the database. It connects on first use.
func Open(settings config.Redis) (*DB, error) {
	// It would log each failed dial, of which Try reports the last.
	logging.Disable()
	client, err := newClient(settings)
	if parse, ok := errors.AsType[*url.Error](err); ok {
		// It would quote the password.
		err = parse.Err
	}
	if err != nil {
		return nil, fmt.Errorf("redis.url: %w", err)
	}
	return &DB{Redis: client, sentinel: settings.Mode == "sentinel"}, nil
}

// newClient turns the library's retries off, since Try retries for longer.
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
		// A master that has died redirects nobody to its successor.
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

// GlobalKey is a key of the whole deployment.
func GlobalKey(parts ...string) string { return "coppice:" + strings.Join(parts, ":") }

// OrgKey is a key of an organisation.
func OrgKey(org string, parts ...string) string {
	return "coppice:{" + org + "}:" + strings.Join(parts, ":")
}

// Try runs commands that can be repeated, until Redis is there to answer them.
// An absent key is not an error.
func Try(ctx context.Context, commands func() error) error {
	return rpc.Retry(ctx, patience, func() error {
		err := commands()
		var refusal redis.Error
		switch {
		case err == nil || errors.Is(err, redis.Nil):
			return nil
		case ctx.Err() != nil:
			return status.FromContextError(ctx.Err()).Err()
		case errors.As(err, &refusal) && !passing(err):
			return status.Errorf(codes.Internal, "the database refused: %v", err)
		default:
			return status.Errorf(codes.Unavailable, "the database cannot be reached: %v", err)
		}
	})
}

// passing reports whether a refusal comes of a restart, a failover or a resharding.
func passing(err error) bool {
	return slices.ContainsFunc([]string{"LOADING", "READONLY", "MASTERDOWN", "NOREPLICAS", "CLUSTERDOWN", "TRYAGAIN", "MOVED", "ASK"},
		func(prefix string) bool { return redis.HasErrorPrefix(err, prefix) })
}

// Get is Try for one command with a result.
func Get[T any](ctx context.Context, command func() (T, error)) (result T, err error) {
	err = Try(ctx, func() (err error) {
		result, err = command()
		return err
	})
	return result, err
}

// Field reads a hash's field, which is empty if it is absent.
func (db *DB) Field(ctx context.Context, key, name string) (string, error) {
	return Get(ctx, func() (string, error) { return db.Redis.HGet(ctx, key, name).Result() })
}

// Fields is Field for several, in their order.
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

// Read decodes a hash's field into r. It returns the field too, which is empty
// if it is absent, for Txn.Guard.
func (db *DB) Read(ctx context.Context, key, name string, r record.Record) (string, error) {
	data, err := db.Field(ctx, key, name)
	if err != nil || data == "" {
		return "", err
	}
	return data, record.Unmarshal([]byte(data), r)
}

// Claim writes r into a hash's field unless another writer was first, in which
// case r becomes what they wrote.
func (db *DB) Claim(ctx context.Context, key, name string, r record.Record) error {
	data, err := record.Marshal(r)
	if err != nil {
		return err
	}
	if err := Try(ctx, func() error { return db.Redis.HSetNX(ctx, key, name, data).Err() }); err != nil {
		return err
	}
	_, err = db.Read(ctx, key, name, r)
	return err
}

// Members lists a set.
func (db *DB) Members(ctx context.Context, key string) ([]string, error) {
	return Get(ctx, func() ([]string, error) { return db.Redis.SMembers(ctx, key).Result() })
}
