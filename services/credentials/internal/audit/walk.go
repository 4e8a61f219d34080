package audit

import (
	"context"
	"math"
	"sort"
	"time"
)

const readBatch = 500

// place is where a walk through a log has got to: the entry that it saw last, and the
// segment that held it or was next to be written. The entry may since have moved from Redis
// into that segment or a later one.
type place struct{ segment, sequence uint64 }

// These stand for a sequence number in a place at one end of its segment.
const (
	segmentStart = 0
	segmentEnd   = math.MaxUint64
)

// step is what one read gave, and where to go on.
type step struct {
	block
	next place
	last bool
}

// after reads the entries that follow a place. It may find none without being at the end.
func (l *Log) after(ctx context.Context, org string, from place) (step, error) {
	return settled(func() (step, error) {
		s, err := l.state(ctx, org)
		if err != nil {
			return step{}, err
		}
		if from.segment > s.mark.GetSegment() {
			seen := max(from.sequence, s.mark.GetSequence())
			left := s.head.GetSequence() - min(seen, s.head.GetSequence())
			b, err := l.tail(ctx, org, s, seen+1, min(left, readBatch))
			return step{block: b, next: place{b.segment, b.last()}, last: left <= readBatch}, err
		}
		b, err := l.segment(ctx, org, from.segment)
		next := place{from.segment + 1, segmentStart}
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

// before reads the entries that precede a place, and no segment that was written before a time.
func (l *Log) before(ctx context.Context, org string, from place, since time.Time) (step, error) {
	return settled(func() (step, error) {
		s, err := l.state(ctx, org)
		if err != nil {
			return step{}, err
		}
		if archived := s.mark.GetSequence(); from.segment > s.mark.GetSegment() {
			end := min(from.sequence, s.head.GetSequence()+1)
			left := end - min(end, archived+1)
			b, err := l.tail(ctx, org, s, end-min(left, readBatch), min(left, readBatch))
			if left > readBatch {
				return step{block: b, next: place{b.segment, b.first}}, err
			}
			return step{block: b, next: place{s.mark.GetSegment(), segmentEnd}, last: s.mark.GetSegment() == 0 || archived > 0 && s.mark.GetWriteMillis() < since.UnixMilli()}, err
		}
		b, err := l.segment(ctx, org, from.segment)
		if len(b.entries) > 0 && from.sequence != segmentEnd {
			if from.sequence > b.last() {
				return step{next: place{from.segment + 1, from.sequence}}, err
			}
			b.entries = b.entries[:max(from.sequence, b.first)-b.first]
		}
		return step{block: b, next: place{from.segment - 1, segmentEnd}, last: from.segment == 1}, err
	})
}

// seek returns the first segment with an entry written at a time or later, by bisection. It
// takes one that cannot be read for such a segment if damagedIsLater.
func (l *Log) seek(ctx context.Context, org string, at time.Time, damagedIsLater bool) (uint64, error) {
	s, err := l.state(ctx, org)
	if err != nil || s.mark.GetWriteMillis() < at.UnixMilli() {
		return s.mark.GetSegment() + 1, err
	}
	earlier := sort.Search(int(s.mark.GetSegment()), func(i int) bool {
		var b block
		if err == nil {
			b, err = l.segment(ctx, org, uint64(i)+1)
		}
		if entry := b.lastEntry(); entry != nil {
			return entry.GetWriteMillis() >= at.UnixMilli()
		}
		return damagedIsLater
	})
	return uint64(earlier) + 1, err
}
