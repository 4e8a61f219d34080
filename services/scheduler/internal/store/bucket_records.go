package store

import (
	"context"
	"errors"
	"strings"

	"github.com/coppice/coppice/internal/database"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// The bucket has a copy of each stored session's record, so that it survives a loss of Redis. The
// transaction that outdates the copy also marks it as stale.

// recordSummary is the part of a session whose change makes the bucket's copy stale.
type recordSummary struct {
	storedSnapshot, names      string
	settings, generation, disk uint64
	suspended, leased          bool
}

func (s *Session) summary() recordSummary {
	return recordSummary{
		s.GetStoredSnapshotId(), strings.Join(s.TemplateNames(), " "), s.Record.GetRulesRevision(), s.GetGeneration(), s.GetSize().GetDiskBytes(),
		s.GetState() == coppicev1.SessionState_SESSION_STATE_SUSPENDED, s.Record.GetLease() != nil,
	}
}

// MarkBucketRecordStale schedules a rewrite of the bucket's copy of a session's record. If the
// session is deleted, the copy and its generation claim are removed instead.
func (t *Txn) MarkBucketRecordStale(sessionID string) {
	t.db.Do("HSET", t.db.Key("unfiled"), sessionID, t.id)
}

// StaleBucketRecords lists the sessions, including deleted ones, whose copy in the bucket is
// stale.
func (s *Store) StaleBucketRecords(ctx context.Context, org string) ([]string, error) {
	return database.Get(ctx, func() ([]string, error) { return s.db.Redis.HKeys(ctx, database.OrgKey(org, "unfiled")).Result() })
}

// SyncBucketRecord calls write if the bucket's copy is stale. It then clears the mark, unless the
// session was marked again in the meantime.
func (s *Store) SyncBucketRecord(ctx context.Context, org, sessionID string, write func() error) error {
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
