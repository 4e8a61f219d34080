// Package auditlog stores each organisation's audit log. The log is a hash chain whose newest entries are
// in Redis and whose older entries are archived in the bucket. Any number of schedulers may write to it,
// because every change is a compare-and-set. docs/audit.md describes the formats.
package auditlog

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/record"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/workqueue"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// An organisation's log in Redis is one hash. It has these two fields, and one field for each entry that
// has not been archived, named by the entry's sequence number.
const (
	headField = "head"
	markField = "mark"

	stateFields = 2
)

// newLogLookupTimeout limits how long a new organisation's first record waits for the bucket.
const newLogLookupTimeout = time.Second

var organisationsKey = database.GlobalKey("audit-organisations")

func logKey(org string) string     { return database.OrgKey(org, "audit-log") }
func writersKey(org string) string { return database.OrgKey(org, "audit-writers") }

// Log holds the audit logs of all organisations.
type Log struct {
	db     *database.DB
	keys   *keyCache
	outbox credentialsv1.AuditOutboxServiceClient
	bucket snapshotterv1.ArchiveServiceClient
	// capacity is the maximum number of entries in Redis for each organisation.
	capacity     uint64
	archiveAfter time.Duration

	watcher *workqueue.Watcher
	// due lists the organisations that have entries to archive or a silent writer to report.
	due     *workqueue.Queue
	started time.Time
	// orgs maps an organisation to its *orgState.
	orgs sync.Map
}

// orgState is what this process keeps in memory for an organisation.
type orgState struct {
	// writing serialises this process's writers, so that they conflict only with other schedulers.
	writing mutex
	// collecting and verifying keep the same work from running twice at once.
	collecting, verifying mutex
	// listed is set once the organisation is known to be in organisationsKey.
	listed atomic.Bool
	// No entry in Redis was written before oldestMillis. It saves polling a log that is not due.
	oldestMillis atomic.Int64
}

// mutex is a lock whose waiters can be cancelled.
type mutex chan struct{}

func (m mutex) acquire(ctx context.Context) error {
	select {
	case m <- struct{}{}:
		return nil
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
}

func (m mutex) release() { <-m }

// Peers are the services that the log depends on.
type Peers struct {
	Keys   credentialsv1.RecordKeyServiceClient
	Outbox credentialsv1.AuditOutboxServiceClient
	Bucket snapshotterv1.ArchiveServiceClient
}

// New returns the log. Call Run to start its background work.
func New(db *database.DB, peers Peers, settings config.Credentials) *Log {
	l := &Log{
		db: db, keys: &keyCache{service: peers.Keys}, outbox: peers.Outbox, bucket: peers.Bucket,
		capacity: uint64(settings.AuditRecords), archiveAfter: settings.AuditArchiveAfter,
		watcher: workqueue.NewWatcher(db, "audit-work", organisationsKey), started: time.Now(),
	}
	l.due = l.watcher.Queue(l.nextWork)
	return l
}

func (l *Log) orgState(org string) *orgState {
	local, _ := l.orgs.LoadOrStore(org, &orgState{writing: make(mutex, 1), collecting: make(mutex, 1), verifying: make(mutex, 1)})
	return local.(*orgState)
}

// state is a consistent read of an organisation's log in Redis.
type state struct {
	head *recordv1.AuditHead
	mark *recordv1.AuditArchiveMark
	// storedHead and storedMark are the encoded values, for use in guards.
	storedHead, storedMark string
	fields                 uint64
}

// backlog is how many entries are in Redis.
func (s state) backlog() uint64 {
	return s.head.GetSequence() - min(s.head.GetSequence(), s.mark.GetSequence())
}

// state reads the state of an organisation's log, and creates the log if it does not exist.
func (l *Log) state(ctx context.Context, org string) (state, error) {
	for {
		var values *redis.SliceCmd
		var fields *redis.IntCmd
		if err := database.Retry(ctx, func() error {
			_, err := l.db.Redis.TxPipelined(ctx, func(pipe redis.Pipeliner) error {
				values, fields = pipe.HMGet(ctx, logKey(org), headField, markField), pipe.HLen(ctx, logKey(org))
				return nil
			})
			return err
		}); err != nil {
			return state{}, err
		}
		s := state{head: &recordv1.AuditHead{}, mark: &recordv1.AuditArchiveMark{}, fields: uint64(fields.Val())}
		s.storedHead, _ = values.Val()[0].(string)
		s.storedMark, _ = values.Val()[1].(string)
		if s.storedHead == "" {
			if err := l.initialise(ctx, org); err != nil && !errors.Is(err, database.ErrConflict) {
				return state{}, err
			}
			continue
		}
		if err := errors.Join(record.Unmarshal([]byte(s.storedHead), s.head), record.Unmarshal([]byte(s.storedMark), s.mark)); err != nil {
			return state{}, status.Errorf(codes.DataLoss, "the audit log's head is damaged (%v): delete %s in Redis, and the log will continue from its archive", err, logKey(org))
		}
		return s, nil
	}
}

// initialise creates a log. If the organisation had one that Redis has lost, the new log continues from
// the end of the archive, with a gap record.
func (l *Log) initialise(ctx context.Context, org string) error {
	key, err := l.keys.forOrganisation(ctx, org)
	if err != nil {
		return err
	}
	hadLog, err := database.Get(ctx, func() (bool, error) { return l.db.Redis.SIsMember(ctx, organisationsKey, org).Result() })
	if err != nil {
		return err
	}
	lookupCtx := ctx
	if !hadLog {
		var cancel context.CancelFunc
		lookupCtx, cancel = context.WithTimeout(ctx, newLogLookupTimeout)
		defer cancel()
	}
	last, err := l.bucket.FindLastSegment(lookupCtx, &snapshotterv1.FindLastSegmentRequest{Organisation: org})
	if err != nil && hadLog {
		return rpc.Wrap(err, "find the end of the audit log's archive")
	}

	mark, chain := &recordv1.AuditArchiveMark{Segment: last.GetNumber()}, chain{key: key, head: &recordv1.AuditHead{Carry: key.carry(nil)}}
	for number := mark.GetSegment(); number > 0 && mark.GetSequence() == 0; number-- {
		b, err := l.readSegment(ctx, org, number)
		if err != nil {
			return err
		}
		if entry := b.lastEntry(); entry != nil {
			mark.Sequence, mark.WriteMillis = b.last(), entry.GetWriteMillis()
			chain.head.Sequence, chain.head.Carry = b.last(), key.carry(entry.GetLink())
		}
	}
	txn := l.db.Begin(org, rand.Text())
	txn.Guard(logKey(org), headField, "")
	txn.Do("DEL", logKey(org))
	txn.Do("HSET", logKey(org), markField, txn.Encode(mark))
	if hadLog || mark.GetSegment() > 0 {
		why := fmt.Sprintf("Redis lost the log, or was restored from a backup: any records that followed record %d were not in the archive", mark.GetSequence())
		if err := chain.add(txn, gapRecord(0, why)); err != nil {
			return err
		}
	}
	chain.write(txn, org)
	l.watcher.Notify(txn)
	return txn.Commit(ctx)
}

func gapRecord(lost uint64, why string) *coppicev1.AuditRecord {
	return &coppicev1.AuditRecord{Action: coppicev1.AuditAction_AUDIT_ACTION_GAP, LostRecords: lost, Error: why}
}

// block holds consecutive entries, read from Redis or from one segment.
type block struct {
	// segment is the segment's number. For entries in Redis, it is the number of the next segment to be
	// written. first is the first entry's sequence number.
	segment, first uint64
	entries        [][]byte
	// problem says why a segment has no entries.
	problem string
}

func (b block) last() uint64 { return b.first + uint64(len(b.entries)) - 1 }

func (b block) lastEntry() *recordv1.AuditEntry {
	if len(b.entries) == 0 {
		return nil
	}
	return decodeEntry(b.entries[len(b.entries)-1])
}

// decodeEntry returns nil for an entry that is missing or damaged.
func decodeEntry(data []byte) *recordv1.AuditEntry {
	entry := &recordv1.AuditEntry{}
	if record.Unmarshal(data, entry) != nil {
		return nil
	}
	return entry
}

func field(sequence uint64) string { return strconv.FormatUint(sequence, 10) }

// readRedis reads count entries from Redis. It returns ErrConflict if entries have been archived since s
// was read.
func (l *Log) readRedis(ctx context.Context, org string, s state, first, count uint64) (block, error) {
	names := []string{markField}
	for i := range count {
		names = append(names, field(first+i))
	}
	values, err := l.db.Fields(ctx, logKey(org), names...)
	if err != nil {
		return block{}, err
	}
	if values[0] != s.storedMark {
		return block{}, database.ErrConflict
	}
	b := block{segment: s.mark.GetSegment() + 1, first: first}
	for _, data := range values[1:] {
		b.entries = append(b.entries, []byte(data))
	}
	return b, nil
}

// retryOnConflict repeats attempt until it does not conflict with another writer.
func retryOnConflict[T any](attempt func() (T, error)) (T, error) {
	for {
		if result, err := attempt(); !errors.Is(err, database.ErrConflict) {
			return result, err
		}
	}
}
