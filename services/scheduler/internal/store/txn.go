package store

import (
	"context"
	"crypto/rand"

	"github.com/coppice/coppice/internal/database"
)

// ErrConflict means that something that a transaction had read has changed.
var ErrConflict = database.ErrConflict

// Txn is changes to one organisation's records that happen together or not at all.
type Txn struct {
	db  *database.Txn
	org string
	// id is also the revision of the sessions that it writes.
	id      string
	written []*Session
}

// Begin starts a transaction.
func (s *Store) Begin(org string) *Txn {
	id := rand.Text()
	return &Txn{db: s.db.Begin(org, id), org: org, id: id}
}

// Commit applies the transaction, or returns ErrConflict. After any other error
// it may or may not have been applied, and committing it again is safe.
func (t *Txn) Commit(ctx context.Context) error {
	if err := t.db.Commit(ctx); err != nil {
		return err
	}
	for _, session := range t.written {
		session.storedAs(t.id)
	}
	return nil
}
