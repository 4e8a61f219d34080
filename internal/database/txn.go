package database

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/redis/go-redis/v9"

	"github.com/coppice/coppice/internal/record"
)

// ErrConflict means that something that a transaction had read has changed.
var ErrConflict = errors.New("the record has changed")

// OverCap means that a transaction would take a count past its cap.
type OverCap struct {
	Field string
	Cap   uint64
}

func (o OverCap) Error() string { return fmt.Sprintf("%s would be over %d", o.Field, o.Cap) }

//go:embed commit.lua
var commitSource string

var commitScript = redis.NewScript(commitSource)

// Txn is changes to one organisation's keys that happen together or not at all.
type Txn struct {
	db      *DB
	org, id string

	guardKeys, capKeys, commandKeys []string
	guardArgs, capArgs, commandArgs []any
	err                             error
}

// Begin starts a transaction. Of those with one id in ten minutes, one is applied.
func (db *DB) Begin(org, id string) *Txn {
	return &Txn{db: db, org: org, id: id}
}

// Commit applies the transaction, or returns ErrConflict or OverCap. After any other error
// it may or may not have been applied, and committing it again is safe.
func (t *Txn) Commit(ctx context.Context) error {
	if t.err != nil {
		return t.err
	}
	keys := slices.Concat([]string{t.Key("txn", t.id)}, t.guardKeys, t.capKeys, t.commandKeys)
	args := slices.Concat([]any{len(t.guardKeys)}, t.guardArgs, []any{len(t.capKeys) / 2}, t.capArgs, t.commandArgs)
	refusal, err := Get(ctx, func() ([]string, error) { return commitScript.Run(ctx, t.db.Redis, keys, args...).StringSlice() })
	switch len(refusal) {
	case 0:
		return err
	case 1:
		return ErrConflict
	default:
		most, _ := strconv.ParseUint(refusal[1], 10, 64)
		return OverCap{Field: refusal[0], Cap: most}
	}
}

// Key is a key of the transaction's organisation.
func (t *Txn) Key(parts ...string) string { return OrgKey(t.org, parts...) }

// Guard requires a hash's field to have a value, or with an empty one to be absent.
func (t *Txn) Guard(key, field, value string) {
	t.guardKeys, t.guardArgs = append(t.guardKeys, key), append(t.guardArgs, field, value)
}

// Cap requires a field of the hash counts, with more added, to stay within the same
// field of caps, if that has one.
func (t *Txn) Cap(counts, caps, field string, more int64) {
	t.capKeys, t.capArgs = append(t.capKeys, counts, caps), append(t.capArgs, field, more)
}

// Count adds to a hash's field, which goes when it comes to zero.
func (t *Txn) Count(key, field string, more int64) { t.Do("count", key, field, more) }

// Do adds a command.
func (t *Txn) Do(command, key string, args ...any) {
	t.commandKeys, t.commandArgs = append(t.commandKeys, key), append(append(t.commandArgs, command, len(args)), args...)
}

// Encode returns r as a command's argument. Commit reports a failure.
func (t *Txn) Encode(r record.Record) []byte {
	data, err := record.Marshal(r)
	t.err = errors.Join(t.err, err)
	return data
}
