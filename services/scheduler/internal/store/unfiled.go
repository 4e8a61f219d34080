package store

import (
	"context"
	"errors"
	"strings"

	"github.com/coppice/coppice/internal/database"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// The write that outdates a session's dossier in storage also marks it as unfiled.

// gist is what of a session its dossier should not be behind on.
type gist struct {
	storedSnapshot, names      string
	settings, generation, disk uint64
	suspended, leased          bool
}

func (s *Session) gist() gist {
	return gist{
		s.GetStoredSnapshotId(), strings.Join(s.TemplateNames(), " "), s.Record.GetRulesRevision(), s.GetGeneration(), s.GetSize().GetDiskBytes(),
		s.GetState() == coppicev1.SessionState_SESSION_STATE_SUSPENDED, s.Record.GetLease() != nil,
	}
}

// MarkUnfiled has a session's dossier written again or, if it is gone, removed with its claim.
func (t *Txn) MarkUnfiled(sessionID string) { t.db.Do("HSET", t.db.Key("unfiled"), sessionID, t.id) }

// Unfiled lists the sessions, deleted ones too, whose dossiers are out of date.
func (s *Store) Unfiled(ctx context.Context, org string) ([]string, error) {
	return database.Get(ctx, func() ([]string, error) { return s.db.Redis.HKeys(ctx, database.OrgKey(org, "unfiled")).Result() })
}

// File calls write if a session is unfiled, and then clears the mark unless it was made anew.
func (s *Store) File(ctx context.Context, org, sessionID string, write func() error) error {
	txn := s.Begin(org)
	mark, err := s.db.Field(ctx, txn.db.Key("unfiled"), sessionID)
	if mark == "" {
		return err
	}
	if err := write(); err != nil {
		return err
	}
	txn.db.Guard(txn.db.Key("unfiled"), sessionID, mark)
	txn.db.Do("HDEL", txn.db.Key("unfiled"), sessionID)
	if err := txn.Commit(ctx); !errors.Is(err, ErrConflict) {
		return err
	}
	return nil
}
