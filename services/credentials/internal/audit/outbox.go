// Package audit is the credentials service's part in the audit log, which the scheduler stores.
// It holds the log's key, and an outbox for the records of this service's own changes.
package audit

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/auditqueue"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/record"
	"github.com/coppice/coppice/internal/symkey"
	"github.com/coppice/coppice/internal/workqueue"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// outboxKey names an organisation's list of OutboxRecords, oldest first.
const outboxKey = "audit-outbox"

// Outbox holds audit records until a scheduler has appended them to the log.
// It implements AuditOutboxService.
type Outbox struct {
	credentialsv1.UnimplementedAuditOutboxServiceServer
	db       *database.DB
	keys     *KeyStore
	watcher  *workqueue.Watcher
	nonEmpty *workqueue.Queue
}

// NewOutbox returns an outbox, which relies on watcher to find the organisations that have records.
func NewOutbox(db *database.DB, keys *KeyStore, watcher *workqueue.Watcher) *Outbox {
	return &Outbox{db: db, keys: keys, watcher: watcher, nonEmpty: watcher.Queue(workqueue.Exists(outboxKey))}
}

// Add makes txn also write the record of its change. If Add fails, txn is unchanged.
func (o *Outbox) Add(ctx context.Context, txn *database.Txn, r *coppicev1.AuditRecord) error {
	key, err := o.keys.Get(ctx)
	if err != nil {
		return err
	}
	r.Time, r.Administrative = cmp.Or(r.GetTime(), timestamppb.Now()), true
	auditqueue.Bound(r)
	data, err := proto.Marshal(r)
	// A record that the log rejects would block the outbox. The log adds a sequence number.
	if err != nil || len(data) > auditqueue.MaxRecordSize-2*binary.MaxVarintLen64 {
		return status.Errorf(codes.InvalidArgument, "an audit record is malformed, or over %d bytes", auditqueue.MaxRecordSize)
	}
	txn.Do("RPUSH", txn.Key(outboxKey), txn.Encode(&credentialsv1.OutboxRecord{Record: data, Mac: mac(key, txn.Organisation(), data)}))
	o.watcher.Notify(txn)
	return nil
}

// mac keeps whoever can write to Redis from getting a forged record into the log.
func mac(key symkey.Key, org string, data []byte) []byte {
	return key.MAC("outbox", append([]byte(org+"\x00"), data...))
}

// ListOutboxes implements AuditOutboxService.
func (o *Outbox) ListOutboxes(ctx context.Context, _ *credentialsv1.ListOutboxesRequest) (*credentialsv1.ListOutboxesResponse, error) {
	orgs, err := o.nonEmpty.Due(ctx)
	return &credentialsv1.ListOutboxesResponse{Organisations: orgs}, err
}

// ReadOutbox implements AuditOutboxService.
func (o *Outbox) ReadOutbox(ctx context.Context, req *credentialsv1.ReadOutboxRequest) (*credentialsv1.ReadOutboxResponse, error) {
	org := req.GetOrganisation()
	if err := database.CheckOrganisation(org); err != nil {
		return nil, err
	}
	list := database.OrgKey(org, outboxKey)
	for {
		first, err := database.Get(ctx, func() ([]string, error) { return o.db.Redis.LRange(ctx, list, 0, 0).Result() })
		if err != nil || len(first) == 0 {
			return &credentialsv1.ReadOutboxResponse{}, err
		}
		if id := fmt.Sprintf("%x", sha256.Sum256([]byte(first[0]))); id != req.GetAcknowledgedId() {
			r, err := o.decode(ctx, org, first[0])
			return &credentialsv1.ReadOutboxResponse{Id: id, Record: r}, err
		}
		// Removing by value is safe if another service has just done the same.
		if err := database.Retry(ctx, func() error { return o.db.Redis.LRem(ctx, list, 1, first[0]).Err() }); err != nil {
			return nil, err
		}
	}
}

// decode returns a gap record in place of one that is damaged or forged.
func (o *Outbox) decode(ctx context.Context, org, stored string) (*coppicev1.AuditRecord, error) {
	key, err := o.keys.Get(ctx)
	if err != nil {
		return nil, err
	}
	entry, r := &credentialsv1.OutboxRecord{}, &coppicev1.AuditRecord{}
	authentic := record.Unmarshal([]byte(stored), entry) == nil && hmac.Equal(entry.GetMac(), mac(key, org, entry.GetRecord()))
	if !authentic {
		r.Action, r.Error = coppicev1.AuditAction_AUDIT_ACTION_GAP, "a record of the credentials service was damaged or forged while it waited in Redis"
		return r, nil
	}
	return r, proto.Unmarshal(entry.GetRecord(), r)
}
