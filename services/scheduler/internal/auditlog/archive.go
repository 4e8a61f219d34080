package auditlog

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/database"
)

// segmentsPerPass keeps one organisation's backlog from delaying the others.
const segmentsPerPass = 16

func (l *Log) archiveDue(ctx context.Context, org string) error {
	for range segmentsPerPass {
		if moved, err := l.archive(ctx, org, time.Now().Add(-l.archiveAfter)); !moved || err != nil {
			return err
		}
	}
	return nil
}

// ArchiveAll archives every entry that is in any log at the time of the call.
func (l *Log) ArchiveAll(ctx context.Context) error {
	if _, err := l.keys.root(ctx); err != nil {
		return err
	}
	if err := l.collectAll(ctx); err != nil {
		return err
	}
	orgs, err := l.db.Members(ctx, organisationsKey)
	return cmp.Or(err, forEach(ctx, orgs, func(ctx context.Context, org string) error {
		s, err := l.state(ctx, org)
		for head := s.head.GetSequence(); err == nil && s.mark.GetSequence() < head; {
			if _, err = l.archive(ctx, org, time.Now().Add(clockSlack)); err == nil {
				s, err = l.state(ctx, org)
			}
		}
		return err
	}))
}

// archive moves one segment to the bucket, if Redis has enough entries to fill one or the oldest entry was
// written before the given time. Entries are deleted from Redis only after the segment is written. Each
// segment number can be written only once, so if two schedulers race, the loser adopts the winner's
// segment.
func (l *Log) archive(ctx context.Context, org string, before time.Time) (moved bool, _ error) {
	return retryOnConflict(func() (bool, error) {
		s, err := l.state(ctx, org)
		if err != nil || s.backlog() == 0 {
			return false, err
		}
		first := s.mark.GetSequence() + 1
		if s.backlog() < l.segmentSize() {
			oldest, err := l.readRedis(ctx, org, s, first, 1)
			if err != nil {
				return false, err
			}
			if written := oldest.lastEntry().GetWriteMillis(); written > before.UnixMilli() {
				l.orgState(org).oldestMillis.Store(min(written, time.Now().UnixMilli()))
				return false, nil
			}
		}
		b, err := l.readRedis(ctx, org, s, first, min(s.backlog(), l.segmentSize()))
		if err != nil {
			return false, err
		}
		if err = l.putSegment(ctx, org, b); err == nil {
			err = l.advanceMark(ctx, org, s, b)
		} else if status.Code(err) == codes.AlreadyExists {
			var now state
			if now, err = l.catchUp(ctx, org); err == nil && now.storedMark == s.storedMark {
				err = status.Errorf(codes.Unavailable, "the storage says that segment %d of an audit log exists, but does not return it", b.segment)
			}
		}
		if err == nil && s.head.GetDropped() > 0 { // There may now be room for the gap record that counts the dropped records.
			_, err = l.commit(ctx, org, l.db.Begin(org, rand.Text()), droppable)
		}
		return err == nil, err
	})
}

// advanceMark moves the mark past the next segment, and deletes that segment's entries from Redis. If the
// segment does not match Redis, the entries stay, and Verify reports the mismatch.
func (l *Log) advanceMark(ctx context.Context, org string, s state, b block) error {
	txn, mark := l.db.Begin(org, rand.Text()), proto.CloneOf(s.mark)
	mark.Segment, mark.WriteMillis = b.segment, max(mark.GetWriteMillis(), b.lastEntry().GetWriteMillis())
	if len(b.entries) > 0 && b.first == mark.GetSequence()+1 && b.last() <= s.head.GetSequence() {
		local, err := l.readRedis(ctx, org, s, b.last(), 1)
		if err != nil {
			return err
		}
		if bytes.Equal(local.entries[0], b.entries[len(b.entries)-1]) {
			var fields []any
			for sequence := b.first; sequence <= b.last(); sequence++ {
				fields = append(fields, field(sequence))
			}
			txn.Do("HDEL", logKey(org), fields...)
			mark.Sequence = b.last()
		}
	}
	txn.Guard(logKey(org), markField, s.storedMark)
	txn.Do("HSET", logKey(org), markField, txn.Encode(mark))
	return txn.Commit(ctx)
}

// catchUp moves the mark to the end of the archive, and returns the resulting state.
func (l *Log) catchUp(ctx context.Context, org string) (state, error) {
	for {
		s, err := l.state(ctx, org)
		if err != nil {
			return s, err
		}
		b, err := l.readSegment(ctx, org, s.mark.GetSegment()+1)
		if err != nil || b.problem == missing {
			return s, err
		}
		// The segment may hold entries that were added after s was read.
		now, err := l.state(ctx, org)
		if err == nil && now.storedMark == s.storedMark {
			err = l.advanceMark(ctx, org, now, b)
		}
		if err != nil && !errors.Is(err, database.ErrConflict) {
			return s, err
		}
	}
}

// reportSilentWriters appends a gap record for each writer that has sent nothing since the given time.
func (l *Log) reportSilentWriters(ctx context.Context, org string, before time.Time) error {
	silent, err := l.db.DueWithScores(ctx, writersKey(org), before, 100)
	for _, z := range silent {
		writer, lastSeen := fmt.Sprint(z.Member), time.UnixMilli(int64(z.Score)).UTC()
		why := fmt.Sprintf("a %s was killed or cut off: it may have had records from after %s", serviceOf(writer), lastSeen.Format(time.RFC3339))
		if _, err := retryOnConflict(func() (bool, error) {
			txn := l.db.Begin(org, txnID(fmt.Sprint(z)))
			txn.Do("ZREM", writersKey(org), writer)
			return l.commit(ctx, org, txn, droppable, gapRecord(0, why))
		}); err != nil {
			return err
		}
	}
	return err
}
