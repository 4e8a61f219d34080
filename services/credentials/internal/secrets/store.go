// Package secrets stores secrets: their metadata in Redis, and their values in the vault.
//
// An organisation's keys in Redis:
//
//	secrets            hash: address to SecretRecord
//	secret-index       sorted set of the addresses
//	secret-revision    counter of changes; also the channel on which they are published
//	secret-receipt:ID  a completed request, or a sign-in in progress
//	loose-values       hash: each value that no record refers to, and its state (see values.go)
//	secret-chores      sorted set of jobs by due time: `discard/VALUE` and `refresh/ADDRESS`
//	unsaved-tokens     hash: VALUE to the encrypted OAuth tokens that are not yet in the vault
//	secret-lease:VALUE lock on a value
//	secret-uses:ID     list of the times of a secret's last uses
package secrets

import (
	"context"
	"crypto/rand"
	"errors"
	"sync"

	"github.com/hashicorp/golang-lru/v2/expirable"
	"golang.org/x/sync/singleflight"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/record"
	"github.com/coppice/coppice/internal/workqueue"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/credentials/internal/audit"
	"github.com/coppice/coppice/services/credentials/internal/keys"
	"github.com/coppice/coppice/services/credentials/internal/oauth"
	"github.com/coppice/coppice/services/credentials/internal/vaults"
)

const (
	recordsKey      = "secrets"
	indexKey        = "secret-index"
	revisionKey     = "secret-revision"
	receiptKey      = "secret-receipt"
	unreferencedKey = "loose-values"
	jobsKey         = "secret-chores"
	unsavedKey      = "unsaved-tokens"
	lockKey         = "secret-lease"
	usesKey         = "secret-uses"
)

// Store holds the secrets of all organisations. Any number may share a database.
type Store struct {
	db        *database.DB
	vaults    *vaults.Pair
	dataKeys  *keys.DataKeys
	outbox    *audit.Outbox
	providers oauth.Providers

	watcher     *workqueue.Watcher
	withDueJobs *workqueue.Queue

	cache   *expirable.LRU[valueVersion, []byte]
	reading singleflight.Group

	feedsMu sync.Mutex
	feeds   map[string]*feed
}

// New returns a store. Call Run to start its background work.
func New(db *database.DB, pair *vaults.Pair, dataKeys *keys.DataKeys, outbox *audit.Outbox, providers oauth.Providers, watcher *workqueue.Watcher) *Store {
	return &Store{
		db: db, vaults: pair, dataKeys: dataKeys, outbox: outbox, providers: providers,
		watcher: watcher, withDueJobs: watcher.Queue(workqueue.FirstScore(jobsKey)),
		cache: expirable.NewLRU[valueVersion, []byte](cacheSize, nil, cacheTTL),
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

// entry is the record that was read at an address.
type entry struct {
	org, address string
	// stored is the encoded record, for use in guards. Both are empty if there was no record.
	stored string
	*credentialsv1.SecretRecord
}

func (s *Store) read(ctx context.Context, org, address string) (e entry, err error) {
	e = entry{org: org, address: address, SecretRecord: &credentialsv1.SecretRecord{}}
	e.stored, err = s.db.Read(ctx, database.OrgKey(org, recordsKey), address, e.SecretRecord)
	return e, err
}

// readAll returns the entries that exist at the addresses, in the same order.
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

// page reads up to size entries that follow the given address. next is empty on the last page.
func (s *Store) page(ctx context.Context, org, after string, size int) (entries []entry, next string, err error) {
	addresses, err := s.db.After(ctx, database.OrgKey(org, indexKey), after, size+1)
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

// replace starts a transaction that replaces an entry with next, or deletes it if next is nil. The
// transaction conflicts if the entry has changed since it was read.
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
		s.markForDeletion(txn, old.GetValueId())
	}
	txn.Do("ZREM", txn.Key(jobsKey), refreshJob+old.address)
	txn.Do("INCR", txn.Key(revisionKey))
	txn.Do("PUBLISH", txn.Key(revisionKey), "")
	return txn
}

// retryOnConflict repeats attempt until it does not conflict with another writer.
func retryOnConflict(attempt func() error) error {
	for {
		if err := attempt(); !errors.Is(err, database.ErrConflict) {
			return err
		}
	}
}
