package store

import (
	"context"
	"crypto/rand"
	"errors"

	"github.com/coppice/coppice/internal/database"
)

// ErrConflict means that a record that the transaction guards has changed since it was read.
var ErrConflict = database.ErrConflict

// Txn is a set of changes to one organisation's records, which are applied together or not at all.
type Txn struct {
	// Optimistic lets the transaction's reads come from a cache. If that was stale, the commit conflicts.
	Optimistic bool

	store *Store
	db    *database.Txn
	org   string
	// id also becomes the revision of each session that the transaction writes.
	id           string
	written      []*Session
	quotaChanges map[string]quotaChange
}

// Begin starts a transaction.
func (s *Store) Begin(org string) *Txn {
	id := rand.Text()
	txn := s.db.Begin(org, id)
	s.watcher.Notify(txn)
	return &Txn{store: s, db: txn, org: org, id: id, quotaChanges: map[string]quotaChange{}}
}

// Database returns the underlying transaction, for packages that keep records of their own.
func (t *Txn) Database() *database.Txn { return t.db }

// Commit applies the transaction, or returns ErrConflict or a quota error. After any other error
// it may or may not have been applied, and committing it again is safe.
func (t *Txn) Commit(ctx context.Context) error {
	t.applyQuotaChanges()
	if err := t.db.Commit(ctx); err != nil {
		if over, ok := errors.AsType[database.CapExceededError](err); ok {
			return quotaError(over)
		}
		return err
	}
	for _, session := range t.written {
		session.markStored(t.id)
	}
	return nil
}
