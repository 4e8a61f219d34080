package auditlog

import (
	"context"
	"math"
	"sort"
	"time"
)

const readBatch = 500

// position is how far a reader has got: the last entry that it read, and the segment that held the entry.
// For an entry that was in Redis, it is the next segment to be written, and the entry may since have been
// archived in that segment or a later one.
type position struct{ segment, sequence uint64 }

// These sequence numbers denote the start and the end of a segment.
const (
	segmentStart = 0
	segmentEnd   = math.MaxUint64
)

// step is the result of one read, and the position of the next.
type step struct {
	block
	next position
	last bool
}

// readAfter reads the entries that follow a position. An empty result does not mean that the log has
// ended.
func (l *Log) readAfter(ctx context.Context, org string, from position) (step, error) {
	return retryOnConflict(func() (step, error) {
		s, err := l.state(ctx, org)
		if err != nil {
			return step{}, err
		}
		if from.segment > s.mark.GetSegment() {
			seen := max(from.sequence, s.mark.GetSequence())
			left := s.head.GetSequence() - min(seen, s.head.GetSequence())
			b, err := l.readRedis(ctx, org, s, seen+1, min(left, readBatch))
			return step{block: b, next: position{b.segment, b.last()}, last: left <= readBatch}, err
		}
		b, err := l.readSegment(ctx, org, from.segment)
		next := position{from.segment + 1, segmentStart}
		if len(b.entries) > 0 && from.sequence >= b.first {
			if from.sequence > b.last() {
				next.sequence = from.sequence
			}
			seen := min(from.sequence, b.last()) - b.first + 1
			b.first, b.entries = b.first+seen, b.entries[seen:]
		}
		return step{block: b, next: next}, err
	})
}

// readBefore reads the entries that precede a position. It skips the archive if all of it is older than
// since.
func (l *Log) readBefore(ctx context.Context, org string, from position, since time.Time) (step, error) {
	return retryOnConflict(func() (step, error) {
		s, err := l.state(ctx, org)
		if err != nil {
			return step{}, err
		}
		if archived := s.mark.GetSequence(); from.segment > s.mark.GetSegment() {
			end := min(from.sequence, s.head.GetSequence()+1)
			left := end - min(end, archived+1)
			b, err := l.readRedis(ctx, org, s, end-min(left, readBatch), min(left, readBatch))
			if left > readBatch {
				return step{block: b, next: position{b.segment, b.first}}, err
			}
			return step{block: b, next: position{s.mark.GetSegment(), segmentEnd}, last: s.mark.GetSegment() == 0 || archived > 0 && s.mark.GetWriteMillis() < since.UnixMilli()}, err
		}
		b, err := l.readSegment(ctx, org, from.segment)
		if len(b.entries) > 0 && from.sequence != segmentEnd {
			if from.sequence > b.last() {
				return step{next: position{from.segment + 1, from.sequence}}, err
			}
			b.entries = b.entries[:max(from.sequence, b.first)-b.first]
		}
		return step{block: b, next: position{from.segment - 1, segmentEnd}, last: from.segment == 1}, err
	})
}

// seek finds the first segment with an entry written at or after the given time, by binary search. An
// unreadable segment counts as such a segment if damagedIsLater is set.
func (l *Log) seek(ctx context.Context, org string, at time.Time, damagedIsLater bool) (uint64, error) {
	s, err := l.state(ctx, org)
	if err != nil || s.mark.GetWriteMillis() < at.UnixMilli() {
		return s.mark.GetSegment() + 1, err
	}
	earlier := sort.Search(int(s.mark.GetSegment()), func(i int) bool {
		var b block
		if err == nil {
			b, err = l.readSegment(ctx, org, uint64(i)+1)
		}
		if entry := b.lastEntry(); entry != nil {
			return entry.GetWriteMillis() >= at.UnixMilli()
		}
		return damagedIsLater
	})
	return uint64(earlier) + 1, err
}
