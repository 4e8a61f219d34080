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

// ErrConflict means that a value guarded by a transaction has changed since it was read.
var ErrConflict = errors.New("the record has changed")

// CapExceededError means that a transaction would take a counter past its cap.
type CapExceededError struct {
	Field string
	Cap   uint64
}

func (o CapExceededError) Error() string { return fmt.Sprintf("%s would be over %d", o.Field, o.Cap) }

//go:embed commit.lua
var commitSource string

var commitScript = redis.NewScript(commitSource)

// Txn is an atomic set of changes to one organisation's keys.
type Txn struct {
	db      *DB
	org, id string

	guardKeys, capKeys, commandKeys []string
	guardArgs, capArgs, commandArgs []any
	afterCommit                     []func()
	err                             error
}

// Begin starts a transaction. Transactions with the same id are applied only once in ten minutes.
func (db *DB) Begin(org, id string) *Txn {
	return &Txn{db: db, org: org, id: id}
}

// Commit applies the transaction, or returns ErrConflict or CapExceededError. After any other error
// it may or may not have been applied, and committing it again is safe.
func (t *Txn) Commit(ctx context.Context) error {
	if t.err != nil {
		return t.err
	}
	keys := slices.Concat([]string{t.Key("txn", t.id)}, t.guardKeys, t.capKeys, t.commandKeys)
	args := slices.Concat([]any{len(t.guardKeys)}, t.guardArgs, []any{len(t.capKeys) / 2}, t.capArgs, t.commandArgs)
	rejection, err := Get(ctx, func() ([]string, error) { return commitScript.Run(ctx, t.db.Redis, keys, args...).StringSlice() })
	switch len(rejection) {
	case 0:
		for _, do := range t.afterCommit {
			do()
		}
		return err
	case 1:
		return ErrConflict
	default:
		limit, _ := strconv.ParseUint(rejection[1], 10, 64)
		return CapExceededError{Field: rejection[0], Cap: limit}
	}
}

// AfterCommit has Commit call do if the transaction was, or may have been, applied.
func (t *Txn) AfterCommit(do func()) { t.afterCommit = append(t.afterCommit, do) }

// Organisation returns the name of the transaction's organisation.
func (t *Txn) Organisation() string { return t.org }

// Key returns a key of the transaction's organisation.
func (t *Txn) Key(parts ...string) string { return OrgKey(t.org, parts...) }

// Guard requires a hash field to equal value. An empty value requires the field not to exist.
func (t *Txn) Guard(key, field, value string) {
	t.guardKeys, t.guardArgs = append(t.guardKeys, key), append(t.guardArgs, field, value)
}

// Cap requires that counts[field] + delta does not exceed caps[field], where counts and caps are
// hashes. There is no limit if caps lacks the field.
func (t *Txn) Cap(counts, caps, field string, delta int64) {
	t.capKeys, t.capArgs = append(t.capKeys, counts, caps), append(t.capArgs, field, delta)
}

// Count adds delta to a hash field, and deletes the field when it reaches zero.
func (t *Txn) Count(key, field string, delta int64) { t.Do("count", key, field, delta) }

// Do adds a command.
func (t *Txn) Do(command, key string, args ...any) {
	t.commandKeys, t.commandArgs = append(t.commandKeys, key), append(append(t.commandArgs, command, len(args)), args...)
}

// DoUnlessExists adds a command that is skipped if the key other exists at that point.
func (t *Txn) DoUnlessExists(other, command, key string, args ...any) {
	t.Do("skip-if-exists", other)
	t.Do(command, key, args...)
}

// Encode marshals r for use as a command's argument. Commit reports any error.
func (t *Txn) Encode(r record.Record) []byte {
	data, err := record.Marshal(r)
	t.err = errors.Join(t.err, err)
	return data
}
