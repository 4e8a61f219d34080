package ownkeys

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

// Record is the state of an organisation's own key in Redis. It is empty if the organisation has never had
// one.
type Record struct {
	*credentialsv1.EncryptionRecord
	Organisation string
	stored       string
}

// Organisations lists the organisations that may have a record.
func (m *Manager) Organisations(ctx context.Context) ([]string, error) {
	return m.db.Members(ctx, organisationsKey)
}

// register must be called before an organisation's first update.
func (m *Manager) register(ctx context.Context, org string) error {
	return database.Retry(ctx, func() error { return m.db.Redis.SAdd(ctx, organisationsKey, org).Err() })
}

// Read returns an organisation's record.
func (m *Manager) Read(ctx context.Context, org string) (r Record, err error) {
	r = Record{EncryptionRecord: &credentialsv1.EncryptionRecord{}, Organisation: org}
	r.stored, err = m.db.Read(ctx, database.OrgKey(org, recordKey), recordField, r.EncryptionRecord)
	return r, err
}

// update calls change and stores the modified record, together with whatever change has added to the
// transaction. It stores nothing if the record is unchanged, and calls change again after a conflict.
func (m *Manager) update(ctx context.Context, org string, change func(Record, *database.Txn) error) error {
	for {
		r, err := m.Read(ctx, org)
		if err != nil {
			return err
		}
		before, txn := proto.Clone(r.EncryptionRecord), m.db.Begin(org, rand.Text())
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

// withLock serialises changes of a key, the clearing of nodes and the end of a revocation. The start of a
// revocation does not wait for the lock.
func (m *Manager) withLock(ctx context.Context, org string, do func(Record) error) error {
	return m.db.WithLock(ctx, database.OrgKey(org, "encryption-lease"), func() error {
		r, err := m.Read(ctx, org)
		if err != nil {
			return err
		}
		return do(r)
	})
}

// revoked reports whether the key service refuses the key.
func (r Record) revoked() bool { return r.GetRevocation() != nil }

// forgotten reports whether the key is revoked and the grace period for storing work is over.
func (r Record) forgotten() bool {
	return r.revoked() && !r.GetRevocation().GetForgetTime().AsTime().After(time.Now())
}

// refusal returns the error for calls that a revocation blocks, or nil if the key is not revoked.
func (r Record) refusal() error {
	if !r.revoked() {
		return nil
	}
	return status.Errorf(codes.FailedPrecondition, "the organisation's encryption key is revoked, since %s: enable it again in its key service", r.GetProblem())
}

func (r Record) state() coppicev1.EncryptionState {
	switch {
	case r.GetCurrent() == nil:
		return coppicev1.EncryptionState_ENCRYPTION_STATE_UNSET
	case r.GetRevocation().GetStopped():
		return coppicev1.EncryptionState_ENCRYPTION_STATE_REVOKED
	case r.revoked():
		return coppicev1.EncryptionState_ENCRYPTION_STATE_REVOKING
	case r.GetProblem() != "":
		return coppicev1.EncryptionState_ENCRYPTION_STATE_UNREACHABLE
	default:
		return coppicev1.EncryptionState_ENCRYPTION_STATE_ACTIVE
	}
}
