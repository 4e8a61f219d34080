package audit

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/auditqueue"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/rpc"
)

const (
	sweepEvery = 10 * time.Second
	// restAfterFailure keeps a flood from becoming one of attempts.
	restAfterFailure = time.Second
	// segmentsPerTurn keeps one organisation's backlog from holding up the others'.
	segmentsPerTurn = 16
	// writerTimeout is how long a writer that has not sent its last batch may be silent.
	writerTimeout = 3 * auditqueue.MaxSilence
)

// Run archives entries, and reports the writers that have vanished, until ctx ends.
func (l *Log) Run(ctx context.Context) {
	started, sweeps := time.Now(), time.NewTicker(min(sweepEvery, l.archiveAfter))
	defer sweeps.Stop()
	// It is better had before the vault next goes away.
	_, err := l.keeper.root(ctx)
	for failing := false; ; {
		if err != nil && !failing && ctx.Err() == nil {
			slog.Warn("audit records cannot be archived", "error", err)
		}
		if failing = err != nil; failing {
			_ = rpc.Sleep(ctx, min(restAfterFailure, l.archiveAfter))
		}
		select {
		case <-ctx.Done():
			return
		case org := <-l.due:
			err = l.takeTurn(ctx, org)
		case <-sweeps.C:
			err = l.eachOrganisation(ctx, func(org string) error {
				// While no service was there to hear them, all were silent.
				if time.Since(started) > writerTimeout {
					if err := l.reportSilent(ctx, org, time.Now().Add(-writerTimeout)); err != nil {
						return err
					}
				}
				return l.takeTurn(ctx, org)
			})
		}
	}
}

func (l *Log) eachOrganisation(ctx context.Context, do func(org string) error) error {
	orgs, err := l.db.Members(ctx, organisationsKey)
	for _, org := range orgs {
		if failure := do(org); err == nil {
			err = failure
		}
	}
	return err
}

func (l *Log) takeTurn(ctx context.Context, org string) error {
	for range segmentsPerTurn {
		if moved, err := l.archive(ctx, org, time.Now().Add(-l.archiveAfter)); !moved || err != nil {
			return err
		}
	}
	return nil
}

// ArchiveAll returns once the bucket has all that every log had when it was called.
func (l *Log) ArchiveAll(ctx context.Context) error {
	if _, err := l.keeper.root(ctx); err != nil {
		return err
	}
	return l.eachOrganisation(ctx, func(org string) error {
		s, err := l.state(ctx, org)
		for head := s.head.GetSequence(); err == nil && s.mark.GetSequence() < head; {
			if _, err = l.archive(ctx, org, time.Now().Add(clockSlack)); err == nil {
				s, err = l.state(ctx, org)
			}
		}
		return err
	})
}

// archive moves one segment to the bucket, if there are entries enough or the first was
// written before a time. The segment is written, and only then does Redis let go of its
// entries. A number is written once, so of two services one takes the other's.
func (l *Log) archive(ctx context.Context, org string, before time.Time) (moved bool, _ error) {
	return settled(func() (bool, error) {
		s, err := l.state(ctx, org)
		if err != nil || s.backlog() == 0 {
			return false, err
		}
		first := s.mark.GetSequence() + 1
		if s.backlog() < l.segmentSize() {
			oldest, err := l.tail(ctx, org, s, first, 1)
			if err != nil || oldest.lastEntry().GetWriteMillis() > before.UnixMilli() {
				return false, err
			}
		}
		b, err := l.tail(ctx, org, s, first, min(s.backlog(), l.segmentSize()))
		if err != nil {
			return false, err
		}
		if err = l.put(ctx, org, b); err == nil {
			err = l.advance(ctx, org, s, b)
		} else if status.Code(err) == codes.AlreadyExists {
			var now state
			if now, err = l.catchUp(ctx, org); err == nil && now.storedMark == s.storedMark {
				err = status.Errorf(codes.Unavailable, "the storage both has and lacks segment %d of an audit log", b.segment)
			}
		}
		if err == nil && s.head.GetDropped() > 0 { // There may be room for their gap now.
			_, err = l.extend(ctx, org, l.db.Begin(org, rand.Text()), ordinary)
		}
		return err == nil, err
	})
}

// advance moves the mark over the next segment, and drops the entries that it holds. One
// that holds others than Redis does is passed over, for Verify to report.
func (l *Log) advance(ctx context.Context, org string, s state, b block) error {
	txn, mark := l.db.Begin(org, rand.Text()), proto.CloneOf(s.mark)
	mark.Segment, mark.WriteMillis = b.segment, max(mark.GetWriteMillis(), b.lastEntry().GetWriteMillis())
	if len(b.entries) > 0 && b.first == mark.GetSequence()+1 && b.last() <= s.head.GetSequence() {
		own, err := l.tail(ctx, org, s, b.last(), 1)
		if err != nil {
			return err
		}
		if bytes.Equal(own.entries[0], b.entries[len(b.entries)-1]) {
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

// catchUp moves the mark to the end of the archive, and returns the state then.
func (l *Log) catchUp(ctx context.Context, org string) (state, error) {
	for {
		s, err := l.state(ctx, org)
		if err != nil {
			return s, err
		}
		b, err := l.segment(ctx, org, s.mark.GetSegment()+1)
		if err != nil || b.problem == missing {
			return s, err
		}
		// The segment may hold entries that were added after s was read.
		now, err := l.state(ctx, org)
		if err == nil && now.storedMark == s.storedMark {
			err = l.advance(ctx, org, now, b)
		}
		if err != nil && !errors.Is(err, database.ErrConflict) {
			return s, err
		}
	}
}

// reportSilent leaves a gap for each writer that was last heard before a time.
func (l *Log) reportSilent(ctx context.Context, org string, before time.Time) error {
	silent, err := database.Get(ctx, func() ([]redis.Z, error) {
		return l.db.Redis.ZRangeArgsWithScores(ctx, redis.ZRangeArgs{
			Key: writersKey(org), ByScore: true, Start: "-inf", Stop: before.UnixMilli(), Count: 100,
		}).Result()
	})
	for _, z := range silent {
		writer, heard := fmt.Sprint(z.Member), time.UnixMilli(int64(z.Score)).UTC()
		why := fmt.Sprintf("a %s was killed or cut off: it may have had records from after %s", kindOf(writer), heard.Format(time.RFC3339))
		if _, err := settled(func() (bool, error) {
			txn := l.db.Begin(org, txnID(fmt.Sprint(z)))
			txn.Do("ZREM", writersKey(org), writer)
			return l.extend(ctx, org, txn, ordinary, gap(0, why))
		}); err != nil {
			return err
		}
	}
	return err
}
