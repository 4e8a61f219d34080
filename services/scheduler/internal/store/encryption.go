package store

import (
	"context"
	"strconv"

	"github.com/coppice/coppice/internal/database"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const haltedKey = "halted"

// MarkHalted records the state that a session was in when a key revocation stopped it. An earlier
// record is kept.
func (t *Txn) MarkHalted(sessionID string, state coppicev1.SessionState) {
	t.db.Do("HSETNX", t.db.Key(haltedKey), sessionID, int(state))
}

// UnmarkHalted reverses MarkHalted.
func (t *Txn) UnmarkHalted(sessionID string) { t.db.Do("HDEL", t.db.Key(haltedKey), sessionID) }

// Halted returns, by session id, the states to restore when a revocation ends.
func (s *Store) Halted(ctx context.Context, org string) (map[string]coppicev1.SessionState, error) {
	fields, err := database.Get(ctx, func() (map[string]string, error) {
		return s.db.Redis.HGetAll(ctx, database.OrgKey(org, haltedKey)).Result()
	})
	states := map[string]coppicev1.SessionState{}
	for id, field := range fields {
		number, _ := strconv.ParseInt(field, 10, 32)
		states[id] = coppicev1.SessionState(number)
	}
	return states, err
}

// SnapshotOwners lists the ids of an organisation's sessions and templates.
func (s *Store) SnapshotOwners(ctx context.Context, org string) ([]string, error) {
	sessions, err := s.indexedIDs(ctx, org, "sessions")
	if err != nil {
		return nil, err
	}
	templates, err := s.indexedIDs(ctx, org, templateIndex)
	return append(sessions, templates...), err
}
