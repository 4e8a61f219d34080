package store

import (
	"context"
	"errors"

	"github.com/coppice/coppice/internal/database"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// The bucket has a copy of each template's and each stored session's record, so that it survives a loss of Redis. The
// transaction that outdates the copy also marks it as stale.

// recordSummary is the part of a session whose change makes the bucket's copy stale.
type recordSummary struct {
	storedSnapshot             string
	settings, generation, disk uint64
	suspended, leased          bool
}

func (s *Session) summary() recordSummary {
	return recordSummary{
		s.GetStoredSnapshotId(), s.Record.GetRulesRevision(), s.GetGeneration(), s.GetSize().GetDiskBytes(),
		s.GetState() == coppicev1.SessionState_SESSION_STATE_SUSPENDED, s.Record.GetLease() != nil,
	}
}

// MarkBucketRecordStale schedules a rewrite of the bucket's copy of a session's or a template's
// record. If that is deleted, the copy and any generation claim are removed instead.
func (t *Txn) MarkBucketRecordStale(id string) {
	t.db.Do("HSET", t.db.Key("unfiled"), id, t.id)
}

// StaleBucketRecords lists the sessions and templates, including deleted ones, whose copy in the
// bucket is stale.
func (s *Store) StaleBucketRecords(ctx context.Context, org string) ([]string, error) {
	return database.Get(ctx, func() ([]string, error) { return s.db.Redis.HKeys(ctx, database.OrgKey(org, "unfiled")).Result() })
}

// SyncBucketRecord calls write if the bucket's copy is stale. It then clears the mark, unless the
// record was marked again in the meantime.
func (s *Store) SyncBucketRecord(ctx context.Context, org, id string, write func() error) error {
	txn := s.Begin(org)
	mark, err := s.db.Field(ctx, txn.db.Key("unfiled"), id)
	if mark == "" {
		return err
	}
	if err := write(); err != nil {
		return err
	}
	txn.db.Guard(txn.db.Key("unfiled"), id, mark)
	txn.db.Do("HDEL", txn.db.Key("unfiled"), id)
	if err := txn.Commit(ctx); !errors.Is(err, ErrConflict) {
		return err
	}
	return nil
}
