// Package store keeps the control plane's records in Redis. Reads are methods of Store. Writes to
// one organisation's records are collected in a Txn, which applies them atomically and only if the
// records that it guards have not changed since they were read.
package store

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/redis/go-redis/v9"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/record"
	"github.com/coppice/coppice/internal/workqueue"
	"github.com/coppice/coppice/services/scheduler/internal/store/keystore"
	"github.com/coppice/coppice/services/scheduler/internal/store/nodestore"
	"github.com/coppice/coppice/services/scheduler/internal/store/policystore"
)

// Store reads and writes the records. It is safe for concurrent use.
type Store struct {
	// Nodes, Keys and Policies hold the records that are independent of sessions.
	Nodes    *nodestore.Store
	Keys     *keystore.Store
	Policies *policystore.Store
	// Queues says which organisations have background work, while Listen runs.
	Queues Queues
	// DefaultArchitecture, if it is set, is that of the template "base".
	DefaultArchitecture string

	watcher   *workqueue.Watcher
	db        *database.DB
	templates templateCache
	// migrated is set once the database is known to have the current layout.
	migrated atomic.Bool
}

// Open returns a store. It connects to Redis on first use.
func Open(settings config.Redis) (*Store, error) {
	db, err := database.Open(settings)
	if err != nil {
		return nil, err
	}
	watcher := workqueue.NewWatcher(db, "work", organisationsKey)
	return &Store{
		Nodes: nodestore.New(db), Keys: keystore.New(db), Policies: policystore.New(db), Queues: newQueues(watcher),
		watcher: watcher, db: db, templates: newTemplateCache(),
	}, nil
}

// Database returns the connection, for packages that keep records of their own.
func (s *Store) Database() *database.DB { return s.db }

// Watcher returns the watcher that every Txn notifies, for packages with queues of their own.
func (s *Store) Watcher() *workqueue.Watcher { return s.watcher }

// Close ends the connections to Redis.
func (s *Store) Close() error { return s.db.Close() }

// Ping fails unless every shard of Redis answers.
func (s *Store) Ping(ctx context.Context) error {
	return database.Retry(ctx, func() error {
		return s.db.EachMaster(ctx, func(ctx context.Context, master *redis.Client) error { return master.Ping(ctx).Err() })
	})
}

// CheckLayout refuses a database that a newer Coppice has written.
func (s *Store) CheckLayout(ctx context.Context) error { return s.db.CheckLayout(ctx) }

// ControlPlane returns the id that all services using this database share.
func (s *Store) ControlPlane(ctx context.Context) (string, error) { return s.db.ControlPlane(ctx) }

// DurabilityWarnings lists the settings of Redis that could make it lose data.
func (s *Store) DurabilityWarnings(ctx context.Context) ([]string, error) {
	return s.db.DurabilityWarnings(ctx)
}

// Listen receives change notices and keeps the queues up to date, until ctx ends.
func (s *Store) Listen(ctx context.Context) {
	var loops sync.WaitGroup
	loops.Go(func() { s.watcher.Run(ctx) })
	loops.Go(func() { s.indexNodesUntilDone(ctx) })
	s.db.Listen(ctx, database.OrgKey("*", "changes"))
	loops.Wait()
}

// Until calls check now, and again whenever the session may have changed, until check is done or
// fails. With an empty id it watches all the organisation's sessions.
func (s *Store) Until(ctx context.Context, org, sessionID string, check func() (done bool, err error)) error {
	return s.db.WaitUntil(ctx, database.OrgKey(org, "changes"), sessionID, check)
}

// read decodes a hash field into r, and reports whether the field exists.
func (s *Store) read(ctx context.Context, key, name string, r record.Record) (bool, error) {
	data, err := s.db.Read(ctx, key, name, r)
	return data != "", err
}
