package auditlog

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/auditqueue"
	"github.com/coppice/coppice/internal/database"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Each kind of record may fill the log in Redis up to this percentage of its capacity. While the bucket is
// unavailable, a flood of one kind therefore leaves room for the more important kinds.
const (
	trafficShare = 80
	callShare    = 90
	changeShare  = 95
	adminShare   = 100
)

const maxWriterName = 64

// priority says what happens to a record when the log is full.
type priority int

const (
	// A droppable record is dropped, and counted in a later gap record.
	droppable priority = iota
	// A required record fails the write, and so prevents the change that it describes.
	required
	// A reserved record describes a change that has already been made. It may use the room that is
	// reserved for admins, and fails the write if even that is full.
	reserved
)

func share(r *coppicev1.AuditRecord, p priority) uint64 {
	switch {
	case p == reserved, p == required && r.GetCaller().GetRole() == coppicev1.Role_ROLE_ADMIN:
		return adminShare
	case p == required:
		return changeShare
	case r.GetAction() == coppicev1.AuditAction_AUDIT_ACTION_OPEN_PORT, r.GetCaller() == nil && !r.GetAdministrative():
		return trafficShare
	default:
		return callShare
	}
}

// chain is a head and the entries that are being appended to it.
type chain struct {
	key     chainKey
	head    *recordv1.AuditHead
	pending []any
}

func (c *chain) add(txn *database.Txn, r *coppicev1.AuditRecord) error {
	auditqueue.Bound(r)
	r.Time, r.Sequence = cmp.Or(r.GetTime(), timestamppb.Now()), c.head.GetSequence()+1
	data, err := proto.Marshal(r)
	if err != nil || len(data) > auditqueue.MaxRecordSize {
		return status.Errorf(codes.InvalidArgument, "an audit record is malformed, or over %d bytes", auditqueue.MaxRecordSize)
	}
	entry := &recordv1.AuditEntry{Record: data, WriteMillis: time.Now().UnixMilli()}
	entry.Link = c.key.link(c.head.GetCarry(), r.GetSequence(), entry)
	c.head.Sequence, c.head.Carry = r.GetSequence(), c.key.carry(entry.GetLink())
	c.pending = append(c.pending, field(r.GetSequence()), txn.Encode(entry))
	return nil
}

func (c *chain) write(txn *database.Txn, org string) {
	txn.Do("HSET", logKey(org), append(c.pending, headField, txn.Encode(c.head))...)
}

// AppendAdministrative appends the record of an administrative change, or fails if the log is
// full. A retry with the same id within ten minutes appends nothing.
func (l *Log) AppendAdministrative(ctx context.Context, org, id string, r *coppicev1.AuditRecord) error {
	if err := database.CheckOrganisation(org); err != nil {
		return err
	}
	id, r.Administrative = txnID(id), true
	_, err := retryOnConflict(func() (bool, error) { return l.commit(ctx, org, l.db.Begin(org, id), required, r) })
	return err
}

// Append appends a batch of records, and reports whether it had to drop some because the log is full. A
// retry with the same batch id within ten minutes appends nothing.
func (l *Log) Append(ctx context.Context, batch *gatewayv1.AddRecordsRequest) (full bool, _ error) {
	org, id, writer, records := batch.GetOrganisation(), txnID(batch.GetBatchId()), batch.GetWriter(), batch.GetRecords()
	if err := database.CheckOrganisation(org); err != nil {
		return false, err
	}
	if len(records) > auditqueue.MaxBatch || len(writer) > maxWriterName {
		return false, status.Errorf(codes.InvalidArgument, "a batch has at most %d records, and a writer's name %d bytes", auditqueue.MaxBatch, maxWriterName)
	}
	if batch.GetLost() > 0 {
		records = append(records, gapRecord(batch.GetLost(), "a "+serviceOf(writer)+" dropped records that it could not deliver"))
	}
	return retryOnConflict(func() (bool, error) {
		txn := l.db.Begin(org, id)
		if batch.GetLast() {
			txn.Do("ZREM", writersKey(org), writer)
		} else if writer != "" {
			txn.Do("ZADD", writersKey(org), time.Now().UnixMilli(), writer)
		}
		return l.commit(ctx, org, txn, droppable, records...)
	})
}

func serviceOf(writer string) string {
	kind, _, _ := strings.Cut(writer, " ")
	return kind
}

func txnID(id string) string {
	return fmt.Sprintf("audit-%x", sha256.Sum256([]byte(cmp.Or(id, rand.Text()))))
}

// commit applies txn together with the new entries. It returns ErrConflict if another scheduler has
// appended to the log in the meantime.
func (l *Log) commit(ctx context.Context, org string, txn *database.Txn, p priority, records ...*coppicev1.AuditRecord) (full bool, _ error) {
	local := l.orgState(org)
	if err := local.writing.acquire(ctx); err != nil {
		return false, err
	}
	defer local.writing.release()
	key, err := l.keys.forOrganisation(ctx, org)
	if err != nil {
		return false, err
	}
	s, err := l.state(ctx, org)
	if listed := &l.orgState(org).listed; err == nil && !listed.Load() {
		err = database.Retry(ctx, func() error { return l.db.Redis.SAdd(ctx, organisationsKey, org).Err() })
		listed.Store(err == nil)
	}
	if err != nil {
		return false, err
	}

	c, head := chain{key: key, head: s.head}, s.head
	if head.GetDropped() > 0 && l.hasRoom(s, trafficShare) {
		if err := c.add(txn, droppedGap(head)); err != nil {
			return false, err
		}
		head.Dropped, head.DropTime = 0, nil
	}
	for _, r := range records {
		switch {
		case l.hasRoom(s, share(r, p)):
			if err := c.add(txn, r); err != nil {
				return false, err
			}
		case p != droppable:
			return false, errFull(s)
		default:
			full = true
			head.Dropped, head.DropTime = head.GetDropped()+max(1, r.GetLostRecords()), cmp.Or(head.GetDropTime(), timestamppb.Now())
		}
	}
	txn.Guard(logKey(org), headField, s.storedHead)
	c.write(txn, org)
	l.watcher.Notify(txn)
	return full, txn.Commit(ctx)
}

func (l *Log) hasRoom(s state, share uint64) bool { return s.backlog() < l.capacity*share/100 }

func errFull(s state) error {
	return status.Errorf(codes.ResourceExhausted, "the audit log has no room, because %d records are waiting to be archived: "+
		"make the storage available again, or raise credentials.audit_records", s.backlog())
}

func droppedGap(head *recordv1.AuditHead) *coppicev1.AuditRecord {
	return gapRecord(head.GetDropped(), "the log was full and waiting for the storage, from "+head.GetDropTime().AsTime().Format(time.RFC3339))
}
