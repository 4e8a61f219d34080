package audit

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
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Each kind of record may fill so many hundredths of the log's room in Redis. So while the
// bucket is away, a flood of one kind leaves room for the kinds above it.
const (
	trafficShare = 80
	callShare    = 90
	changeShare  = 95
	adminShare   = 100
)

const (
	// maxRecordSize is above that of any record whose texts are cut.
	maxRecordSize = 15 << 10
	maxWriterName = 64
)

// need is how much a record matters to what it is about.
type need int

const (
	// An ordinary record that finds no room is counted as lost.
	ordinary need = iota
	// A change is not made without its required record.
	required
	// An unstoppable event, such as a key's revocation, has an admin's room but does not wait for it.
	unstoppable
)

func share(r *coppicev1.AuditRecord, n need) uint64 {
	switch {
	case n == unstoppable, n == required && r.GetCaller().GetRole() == coppicev1.Role_ROLE_ADMIN:
		return adminShare
	case n == required:
		return changeShare
	case r.GetAction() == coppicev1.AuditAction_AUDIT_ACTION_OPEN_PORT, r.GetCaller() == nil && !r.GetAdministrative():
		return trafficShare
	default:
		return callShare
	}
}

// chain is a head, and the entries that are being added to it.
type chain struct {
	key     chainKey
	head    *credentialsv1.ChainHead
	pending []any
}

func (c *chain) add(txn *database.Txn, r *coppicev1.AuditRecord) error {
	auditqueue.Bound(r)
	r.Time, r.Sequence = cmp.Or(r.GetTime(), timestamppb.Now()), c.head.GetSequence()+1
	data, err := proto.Marshal(r)
	if err != nil || len(data) > maxRecordSize {
		return status.Errorf(codes.InvalidArgument, "an audit record is malformed, or over %d bytes", maxRecordSize)
	}
	entry := &credentialsv1.ChainEntry{Record: data, WriteMillis: time.Now().UnixMilli()}
	entry.Link = c.key.link(c.head.GetCarry(), r.GetSequence(), entry)
	c.head.Sequence, c.head.Carry = r.GetSequence(), c.key.carry(entry.GetLink())
	c.pending = append(c.pending, field(r.GetSequence()), txn.Encode(entry))
	return nil
}

func (c *chain) write(txn *database.Txn, org string) {
	txn.Do("HSET", logKey(org), append(c.pending, headField, txn.Encode(c.head))...)
}

// Commit applies a transaction together with the record of it, or not at all. ErrConflict
// may also mean that another service has added to the log.
func (l *Log) Commit(ctx context.Context, org string, txn *database.Txn, r *coppicev1.AuditRecord) error {
	r.Administrative = true
	_, err := l.extend(ctx, org, txn, required, r)
	return err
}

// Keep adds the record of an administrative change, unless one with its id was kept lately.
func (l *Log) Keep(ctx context.Context, org, id string, r *coppicev1.AuditRecord) error {
	id = txnID(id)
	_, err := settled(func() (any, error) { return nil, l.Commit(ctx, org, l.db.Begin(org, id), r) })
	return err
}

// Append adds a batch, unless one with its id was kept lately. It counts the records that
// find no room, and reports whether there were any.
func (l *Log) Append(ctx context.Context, batch *credentialsv1.AuditRequest) (full bool, _ error) {
	org, id, writer, records := batch.GetOrganisation(), txnID(batch.GetBatchId()), batch.GetWriter(), batch.GetRecords()
	if len(records) > auditqueue.MaxBatch || len(writer) > maxWriterName {
		return false, status.Errorf(codes.InvalidArgument, "a batch has at most %d records, and a writer's name %d bytes", auditqueue.MaxBatch, maxWriterName)
	}
	if batch.GetLost() > 0 {
		records = append(records, gap(batch.GetLost(), "a "+kindOf(writer)+" dropped records that it could not deliver"))
	}
	return settled(func() (bool, error) {
		txn := l.db.Begin(org, id)
		if batch.GetLast() {
			txn.Do("ZREM", writersKey(org), writer)
		} else if writer != "" {
			txn.Do("ZADD", writersKey(org), time.Now().UnixMilli(), writer)
		}
		return l.extend(ctx, org, txn, ordinary, records...)
	})
}

func kindOf(writer string) string {
	kind, _, _ := strings.Cut(writer, " ")
	return kind
}

func txnID(id string) string {
	return fmt.Sprintf("audit-%x", sha256.Sum256([]byte(cmp.Or(id, rand.Text()))))
}

// Stage makes the record of something that happens whatever the log says part of a
// transaction, which may conflict for it. After an error the transaction is as it was.
func (l *Log) Stage(ctx context.Context, org string, txn *database.Txn, r *coppicev1.AuditRecord) error {
	r.Administrative = true
	_, err := l.stage(ctx, org, txn, unstoppable, r)
	return err
}

// extend commits a transaction with records, if the head has not moved meanwhile.
func (l *Log) extend(ctx context.Context, org string, txn *database.Txn, n need, records ...*coppicev1.AuditRecord) (full bool, _ error) {
	own := l.local(org)
	if err := own.writing.take(ctx); err != nil {
		return false, err
	}
	defer own.writing.release()
	full, err := l.stage(ctx, org, txn, n, records...)
	if err != nil {
		return false, err
	}
	return full, txn.Commit(ctx)
}

func (l *Log) stage(ctx context.Context, org string, txn *database.Txn, n need, records ...*coppicev1.AuditRecord) (full bool, _ error) {
	key, err := l.keeper.keyOf(ctx, org)
	if err != nil {
		return false, err
	}
	s, err := l.state(ctx, org)
	if listed := &l.local(org).listed; err == nil && !listed.Load() {
		err = database.Retry(ctx, func() error { return l.db.Redis.SAdd(ctx, organisationsKey, org).Err() })
		listed.Store(err == nil)
	}
	if err != nil {
		return false, err
	}

	c, head := chain{key: key, head: s.head}, s.head
	hasRoom := func(share uint64) bool { return s.backlog() < l.capacity*share/100 }
	if head.GetDropped() > 0 && hasRoom(trafficShare) {
		if err := c.add(txn, droppedGap(head)); err != nil {
			return false, err
		}
		head.Dropped, head.DropTime = 0, nil
	}
	for _, r := range records {
		switch {
		case hasRoom(share(r, n)):
			if err := c.add(txn, r); err != nil {
				return false, err
			}
		case n == required:
			return false, status.Errorf(codes.ResourceExhausted, "the audit log has no room, since %d records wait for the storage: "+
				"bring that back, or raise credentials.audit_records", s.backlog())
		default:
			full = true
			head.Dropped, head.DropTime = head.GetDropped()+max(1, r.GetLostRecords()), cmp.Or(head.GetDropTime(), timestamppb.Now())
		}
	}
	txn.Guard(logKey(org), headField, s.storedHead)
	c.write(txn, org)
	if s.backlog() >= l.segmentSize() {
		select {
		case l.due <- org:
		default: // The next sweep finds it.
		}
	}
	return full, nil
}

func droppedGap(head *credentialsv1.ChainHead) *coppicev1.AuditRecord {
	return gap(head.GetDropped(), "the log was full and waiting for the storage, from "+head.GetDropTime().AsTime().Format(time.RFC3339))
}
