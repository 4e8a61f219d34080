// Package ownkey is the record in Redis of an organisation's own key. The credentials
// service finds out how the key stands, and schedulers act on that.
package ownkey

import (
	"context"
	"crypto/rand"
	"errors"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/database"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const recordKey, recordField = "encryption", "record"

var organisationsKey = database.GlobalKey("encrypting-organisations")

// Record is empty for an organisation that has never had a key of its own.
type Record struct {
	*credentialsv1.EncryptionRecord
	Organisation string
	stored       string
}

// Book is the records of all organisations.
type Book struct{ DB *database.DB }

// Organisations lists those that may have a record.
func (b Book) Organisations(ctx context.Context) ([]string, error) {
	return b.DB.Members(ctx, organisationsKey)
}

// Enter must come before an organisation's first Update.
func (b Book) Enter(ctx context.Context, org string) error {
	return database.Retry(ctx, func() error { return b.DB.Redis.SAdd(ctx, organisationsKey, org).Err() })
}

// Read returns an organisation's record.
func (b Book) Read(ctx context.Context, org string) (r Record, err error) {
	r = Record{EncryptionRecord: &credentialsv1.EncryptionRecord{}, Organisation: org}
	r.stored, err = b.DB.Read(ctx, database.OrgKey(org, recordKey), recordField, r.EncryptionRecord)
	return r, err
}

// Update writes what change makes of a record, with what it adds to the transaction,
// unless it leaves the record as it is. It is asked again if another gets in between.
func (b Book) Update(ctx context.Context, org string, change func(Record, *database.Txn) error) error {
	for {
		r, err := b.Read(ctx, org)
		if err != nil {
			return err
		}
		before, txn := proto.Clone(r.EncryptionRecord), b.DB.Begin(org, rand.Text())
		if err := change(r, txn); err != nil || proto.Equal(before, r.EncryptionRecord) {
			return err
		}
		txn.Guard(txn.Key(recordKey), recordField, r.stored)
		txn.Do("HSET", txn.Key(recordKey), recordField, txn.Encode(r.EncryptionRecord))
		if err := txn.Commit(ctx); !errors.Is(err, database.ErrConflict) {
			return err
		}
	}
}

// Exclusively keeps apart the changes of a key, the clearing of nodes and the end of a
// revocation. A revocation's start does not wait for it.
func (b Book) Exclusively(ctx context.Context, org string, do func(Record) error) error {
	return b.DB.WithLock(ctx, database.OrgKey(org, "encryption-lease"), func() error {
		r, err := b.Read(ctx, org)
		if err != nil {
			return err
		}
		return do(r)
	})
}

// Revoked reports whether the key service refuses the key.
func (r Record) Revoked() bool { return r.GetRevocation() != nil }

// Forgotten reports whether the time for storing work after a revocation is over.
func (r Record) Forgotten() bool {
	return r.Revoked() && !r.GetRevocation().GetForgetTime().AsTime().After(time.Now())
}

// Refusal is the answer to what a revocation bars, and nil without one.
func (r Record) Refusal() error {
	if !r.Revoked() {
		return nil
	}
	return status.Errorf(codes.FailedPrecondition, "the organisation's encryption key is revoked, since %s: enable it again in its key service", r.GetProblem())
}

// State is how the key stands.
func (r Record) State() coppicev1.EncryptionState {
	switch {
	case r.GetCurrent() == nil:
		return coppicev1.EncryptionState_ENCRYPTION_STATE_UNSET
	case r.GetRevocation().GetStopped():
		return coppicev1.EncryptionState_ENCRYPTION_STATE_REVOKED
	case r.Revoked():
		return coppicev1.EncryptionState_ENCRYPTION_STATE_REVOKING
	case r.GetProblem() != "":
		return coppicev1.EncryptionState_ENCRYPTION_STATE_UNREACHABLE
	default:
		return coppicev1.EncryptionState_ENCRYPTION_STATE_ACTIVE
	}
}
