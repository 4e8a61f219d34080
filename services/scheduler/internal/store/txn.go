package store

import (
	"context"
	"crypto/rand"
	"errors"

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
	tallies map[string]tally
}

// Begin starts a transaction.
func (s *Store) Begin(org string) *Txn {
	id := rand.Text()
	return &Txn{db: s.db.Begin(org, id), org: org, id: id, tallies: map[string]tally{}}
}

// Commit applies the transaction, or returns ErrConflict or a quota's refusal. After any
// other error it may or may not have been applied, and committing it again is safe.
func (t *Txn) Commit(ctx context.Context) error {
	t.count()
	if err := t.db.Commit(ctx); err != nil {
		if over, ok := errors.AsType[database.OverCap](err); ok {
			return overQuota(over)
		}
		return err
	}
	for _, session := range t.written {
		session.storedAs(t.id)
	}
	return nil
}
