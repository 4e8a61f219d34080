// Package secrets keeps secrets: their descriptions in Redis, their values in the vault.
//
// An organisation's keys in Redis:
//
//	secrets            hash: address to SecretRecord
//	secret-index       sorted set of the addresses
//	secret-revision    grows with every change, which is also published there
//	secret-receipt:ID  a request that was answered, or a sign-in under way
//	loose-values       hash: the values that no record names, to `pending` or `doomed`
//	secret-chores      sorted set, by when due: `discard/VALUE` and `refresh/ADDRESS`
//	unsaved-tokens     hash: VALUE to the sealed OAuth tokens that the vault has yet to take
//	secret-lease:VALUE held by whoever rewrites a value
//	secret-uses:ID     list of the times of a secret's last uses
package secrets

import (
	"context"
	"crypto/rand"
	"errors"
	"sync"

	"github.com/hashicorp/golang-lru/v2/expirable"
	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/singleflight"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/record"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/credentials/internal/audit"
	"github.com/coppice/coppice/services/credentials/internal/keys"
	"github.com/coppice/coppice/services/credentials/internal/oauth"
	"github.com/coppice/coppice/services/credentials/internal/vaults"
)

const (
	recordsKey  = "secrets"
	indexKey    = "secret-index"
	revisionKey = "secret-revision"
	receiptKey  = "secret-receipt"
	looseKey    = "loose-values"
	choresKey   = "secret-chores"
	unsavedKey  = "unsaved-tokens"
	leaseKey    = "secret-lease"
	usesKey     = "secret-uses"
)

// Store is the secrets of all organisations. Any number may share a database.
type Store struct {
	db        *database.DB
	vaults    *vaults.Pair
	ring      *keys.Ring
	audit     *audit.Log
	providers oauth.Providers

	cache   *expirable.LRU[edition, []byte]
	reading singleflight.Group

	feedsMu sync.Mutex
	feeds   map[string]*feed
}

// New returns a store, which Run must run.
func New(db *database.DB, pair *vaults.Pair, ring *keys.Ring, log *audit.Log, providers oauth.Providers) *Store {
	return &Store{
		db: db, vaults: pair, ring: ring, audit: log, providers: providers,
		cache: expirable.NewLRU[edition, []byte](cachedValues, nil, cachedFor),
		feeds: map[string]*feed{},
	}
}

// address is a secret's name and scope, in a form that sorts by name.
func address(name string, scope *coppicev1.Scope) string { return name + " " + scopeText(scope) }

func scopeText(scope *coppicev1.Scope) string {
	switch within := scope.GetWithin().(type) {
	case *coppicev1.Scope_Project:
		return "project:" + within.Project
	case *coppicev1.Scope_User:
		return "user:" + within.User
	case *coppicev1.Scope_Session:
		return "session:" + within.Session
	default:
		return "organisation"
	}
}

// entry is what an address held when it was read.
type entry struct {
	org, address string
	// stored and the record are empty if it held nothing.
	stored string
	*credentialsv1.SecretRecord
}

func (s *Store) read(ctx context.Context, org, address string) (e entry, err error) {
	e = entry{org: org, address: address, SecretRecord: &credentialsv1.SecretRecord{}}
	e.stored, err = s.db.Read(ctx, database.OrgKey(org, recordsKey), address, e.SecretRecord)
	return e, err
}

// readAll returns those of the addresses that hold something, in order.
func (s *Store) readAll(ctx context.Context, org string, addresses []string) (entries []entry, err error) {
	fields, err := s.db.Fields(ctx, database.OrgKey(org, recordsKey), addresses...)
	for i, stored := range fields {
		if stored != "" {
			e := entry{org: org, address: addresses[i], stored: stored, SecretRecord: &credentialsv1.SecretRecord{}}
			if err := record.Unmarshal([]byte(stored), e.SecretRecord); err != nil {
				return nil, err
			}
			entries = append(entries, e)
		}
	}
	return entries, err
}

// page reads the entries of up to size addresses after one. next is empty at the end.
func (s *Store) page(ctx context.Context, org, after string, size int) (entries []entry, next string, err error) {
	addresses, err := database.Get(ctx, func() ([]string, error) {
		return s.db.Redis.ZRangeArgs(ctx, redis.ZRangeArgs{
			Key: database.OrgKey(org, indexKey), Start: "(" + after, Stop: "+", ByLex: true, Count: int64(size + 1),
		}).Result()
	})
	if err != nil {
		return nil, "", err
	}
	if len(addresses) > size {
		addresses, next = addresses[:size], addresses[size-1]
	}
	entries, err = s.readAll(ctx, org, addresses)
	return entries, next, err
}

// List returns a page of secrets, by name.
func (s *Store) List(ctx context.Context, org, token string, size int) (*coppicev1.ListSecretsResponse, error) {
	if token != "" && !addressPattern.MatchString(token) {
		return nil, status.Error(codes.InvalidArgument, "the page token is not one that a list returned")
	}
	entries, next, err := s.page(ctx, org, token, size)
	page := &coppicev1.ListSecretsResponse{NextPageToken: next}
	for _, e := range entries {
		page.Secrets = append(page.Secrets, e.GetSecret())
	}
	return page, err
}

// replace begins a transaction that puts next, or with nil nothing, in the place
// of an entry that has not changed since it was read.
func (s *Store) replace(old entry, next *credentialsv1.SecretRecord) *database.Txn {
	txn := s.db.Begin(old.org, rand.Text())
	txn.Guard(txn.Key(recordsKey), old.address, old.stored)
	if next == nil {
		txn.Do("HDEL", txn.Key(recordsKey), old.address)
		txn.Do("ZREM", txn.Key(indexKey), old.address)
	} else {
		txn.Do("HSET", txn.Key(recordsKey), old.address, txn.Encode(next))
		txn.Do("ZADD", txn.Key(indexKey), 0, old.address)
	}
	if old.stored != "" && old.GetValueId() != next.GetValueId() {
		doom(txn, old.GetValueId())
	}
	txn.Do("ZREM", txn.Key(choresKey), refreshChore+old.address)
	txn.Do("INCR", txn.Key(revisionKey))
	txn.Do("PUBLISH", txn.Key(revisionKey), "")
	return txn
}

// untilApplied repeats what reads and then commits, while others get in between.
func untilApplied(attempt func() error) error {
	for {
		if err := attempt(); !errors.Is(err, database.ErrConflict) {
			return err
		}
	}
}
