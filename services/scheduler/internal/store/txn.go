package store

import (
	"context"
	"crypto/rand"
	_ "embed"
	"errors"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/coppice/coppice/internal/record"
)

// ErrConflict means that something that a transaction had read has changed.
var ErrConflict = errors.New("the record has changed")

//go:embed commit.lua
var commitSource string

var commitScript = redis.NewScript(commitSource)

// Txn is changes to one organisation's records that happen together or not at all.
type Txn struct {
	store *Store
	org   string
	// id is also the revision of the sessions that it writes.
	id string

	guardKeys, commandKeys []string
	guardArgs, commandArgs []any
	written                []*Session
	err                    error
}

// Begin starts a transaction.
func (s *Store) Begin(org string) *Txn {
	return &Txn{store: s, org: org, id: rand.Text()}
}

// Commit applies the transaction, or returns ErrConflict. After any other error
// it may or may not have been applied, and committing it again is safe.
func (t *Txn) Commit(ctx context.Context) error {
	if t.err != nil {
		return t.err
	}
	keys := slices.Concat([]string{t.key("txn", t.id)}, t.guardKeys, t.commandKeys)
	args := slices.Concat([]any{len(t.guardKeys)}, t.guardArgs, t.commandArgs)
	var applied bool
	err := try(ctx, func() (err error) {
		applied, err = commitScript.Run(ctx, t.store.redis, keys, args...).Bool()
		return err
	})
	if err != nil {
		return err
	}
	if !applied {
		return ErrConflict
	}
	for _, session := range t.written {
		session.revision, session.placedOn = t.id, session.placement()
	}
	return nil
}

func (t *Txn) key(parts ...string) string { return orgKey(t.org, parts...) }

// guard requires a hash's field to have a value, or with an empty one to be absent.
func (t *Txn) guard(key, field, value string) {
	t.guardKeys, t.guardArgs = append(t.guardKeys, key), append(t.guardArgs, field, value)
}

func (t *Txn) do(command, key string, args ...any) {
	t.commandKeys, t.commandArgs = append(t.commandKeys, key), append(append(t.commandArgs, command, len(args)), args...)
}

func (t *Txn) encode(r record.Record) []byte {
	data, err := record.Marshal(r)
	t.err = errors.Join(t.err, err)
	return data
}
