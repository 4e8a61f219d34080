// Package audit keeps each organisation's audit log: a keyed chain whose newest entries
// are in Redis, and whose older ones are in the bucket. docs/audit.md gives the formats.
package audit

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
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/credentials/internal/vaults"
)

// An organisation's log in Redis is one hash: these two fields, and an entry under each
// sequence number after the mark's, up to the head's.
const (
	headField = "head"
	markField = "mark"
)

// glance is how long a new organisation's first record waits for the bucket.
const glance = time.Second

var organisationsKey = database.GlobalKey("audit-organisations")

func logKey(org string) string     { return database.OrgKey(org, "audit-log") }
func writersKey(org string) string { return database.OrgKey(org, "audit-writers") }

// Log is the records of all organisations. Any number may share Redis, vault and bucket.
type Log struct {
	db     *database.DB
	keeper *keeper
	bucket snapshotterv1.ArchiveServiceClient
	// capacity is the most entries that Redis holds of an organisation.
	capacity     uint64
	archiveAfter time.Duration

	// due names organisations that have a segment's worth in Redis.
	due    chan string
	locals sync.Map
}

// local is what one service keeps of an organisation.
type local struct {
	// Writers take turns, so that they conflict only with other services.
	writing, verifying turn
	listed             atomic.Bool
}

type turn chan struct{}

func (t turn) take(ctx context.Context) error {
	select {
	case t <- struct{}{}:
		return nil
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
}

func (t turn) release() { <-t }

// New returns the log, whose archiving begins with Run.
func New(db *database.DB, pair *vaults.Pair, bucket snapshotterv1.ArchiveServiceClient, settings config.Credentials) *Log {
	return &Log{
		db: db, keeper: &keeper{db: db, vaults: pair}, bucket: bucket,
		capacity: uint64(settings.AuditRecords), archiveAfter: settings.AuditArchiveAfter, due: make(chan string, 64),
	}
}

func (l *Log) local(org string) *local {
	own, _ := l.locals.LoadOrStore(org, &local{writing: make(turn, 1), verifying: make(turn, 1)})
	return own.(*local)
}

// state is where an organisation's log stood at one instant.
type state struct {
	head *credentialsv1.ChainHead
	mark *credentialsv1.ArchiveMark
	// These are as Redis had them, for guards.
	storedHead, storedMark string
	fields                 uint64
}

// backlog is how many entries are in Redis.
func (s state) backlog() uint64 {
	return s.head.GetSequence() - min(s.head.GetSequence(), s.mark.GetSequence())
}

// state reads an organisation's, and begins its log if there is none.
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
		s := state{head: &credentialsv1.ChainHead{}, mark: &credentialsv1.ArchiveMark{}, fields: uint64(fields.Val())}
		s.storedHead, _ = values.Val()[0].(string)
		s.storedMark, _ = values.Val()[1].(string)
		if s.storedHead == "" {
			if err := l.begin(ctx, org); err != nil && !errors.Is(err, database.ErrConflict) {
				return state{}, err
			}
			continue
		}
		if err := errors.Join(record.Unmarshal([]byte(s.storedHead), s.head), record.Unmarshal([]byte(s.storedMark), s.mark)); err != nil {
			return state{}, status.Errorf(codes.DataLoss, "the audit log's head is damaged (%v): delete %s in Redis, and the log goes on from its archive", err, logKey(org))
		}
		return s, nil
	}
}

// begin gives a log its head. One that Redis has lost goes on from its archive, with a gap.
func (l *Log) begin(ctx context.Context, org string) error {
	key, err := l.keeper.keyOf(ctx, org)
	if err != nil {
		return err
	}
	known, err := database.Get(ctx, func() (bool, error) { return l.db.Redis.SIsMember(ctx, organisationsKey, org).Result() })
	if err != nil {
		return err
	}
	asking := ctx
	if !known {
		var cancel context.CancelFunc
		asking, cancel = context.WithTimeout(ctx, glance)
		defer cancel()
	}
	last, err := l.bucket.FindLastSegment(asking, &snapshotterv1.FindLastSegmentRequest{Organisation: org})
	if err != nil && known {
		return rpc.Wrap(err, "find where the audit log's archive ends")
	}

	mark, chain := &credentialsv1.ArchiveMark{Segment: last.GetNumber()}, chain{key: key, head: &credentialsv1.ChainHead{Carry: key.carry(nil)}}
	for number := mark.GetSegment(); number > 0 && mark.GetSequence() == 0; number-- {
		b, err := l.segment(ctx, org, number)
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
	if known || mark.GetSegment() > 0 {
		why := fmt.Sprintf("Redis lost the log, or was restored from a backup: whatever followed record %d was not in the archive", mark.GetSequence())
		if err := chain.add(txn, gap(0, why)); err != nil {
			return err
		}
	}
	chain.write(txn, org)
	return txn.Commit(ctx)
}

func gap(lost uint64, why string) *coppicev1.AuditRecord {
	return &coppicev1.AuditRecord{Action: coppicev1.AuditAction_AUDIT_ACTION_GAP, LostRecords: lost, Error: why}
}

// block is consecutive entries, from Redis or from a segment.
type block struct {
	// segment holds them, or for those in Redis is the next to be written.
	segment, first uint64
	entries        [][]byte
	// problem says why a segment has no entries.
	problem string
}

func (b block) last() uint64 { return b.first + uint64(len(b.entries)) - 1 }

func (b block) lastEntry() *credentialsv1.ChainEntry {
	if len(b.entries) == 0 {
		return nil
	}
	return decodeEntry(b.entries[len(b.entries)-1])
}

// decodeEntry returns nil for an entry that is missing or damaged.
func decodeEntry(data []byte) *credentialsv1.ChainEntry {
	entry := &credentialsv1.ChainEntry{}
	if record.Unmarshal(data, entry) != nil {
		return nil
	}
	return entry
}

func field(sequence uint64) string { return strconv.FormatUint(sequence, 10) }

// tail reads count entries from Redis. It is ErrConflict if the mark has moved since s.
func (l *Log) tail(ctx context.Context, org string, s state, first, count uint64) (block, error) {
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

// settled repeats an attempt for as long as another writer gets in its way.
func settled[T any](attempt func() (T, error)) (T, error) {
	for {
		if result, err := attempt(); !errors.Is(err, database.ErrConflict) {
			return result, err
		}
	}
}
