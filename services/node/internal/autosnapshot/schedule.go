package autosnapshot

import (
	"crypto/sha256"
	"encoding/binary"
	"time"

	"github.com/coppice/coppice/services/node/internal/sandbox"
)

// maxRetryDelay is the longest wait before a postponed tick is tried again.
const maxRetryDelay = 5 * time.Second

// schedule is when one sandbox's ticks are due. It is not stored: the instants follow from the
// session's id, so they are the same after a restart.
type schedule struct {
	disk, full series
	// running is set during a tick. stale is set from its end until the next update, because
	// the tick may have changed the full interval.
	running, stale bool
	// retryAt is when a postponed tick is tried again.
	retryAt time.Time
}

// series is the ticks of one kind.
type series struct {
	// interval is zero if there are none.
	interval time.Duration
	// phase is the ticks' offset within their intervals. Both kinds have the same, so that a
	// full tick coincides with a disk tick and replaces it.
	phase uint64
	// last is when the last tick began, or else when the sandbox was first seen.
	last   time.Time
	ticked bool
	// stretched means that the pause budget sets the interval. That interval changes with
	// every tick, so it counts from the last one.
	stretched bool
}

func newSchedule(sessionID string, now time.Time) *schedule {
	hash := sha256.Sum256([]byte(sessionID))
	first := series{phase: binary.BigEndian.Uint64(hash[:]) >> 1, last: now}
	return &schedule{disk: first, full: first}
}

func (s *schedule) update(intervals sandbox.TickIntervals) {
	s.disk.interval, s.full.interval, s.full.stretched = intervals.Disk, intervals.Full, intervals.Stretched
	s.stale = false
}

// due reports whether a tick is due, and until when it may wait for others. It may wait for
// half an interval, which leaves the other half for taking it.
func (s *schedule) due(now time.Time) (deadline time.Time, due bool) {
	if s.running || s.stale || now.Before(s.retryAt) {
		return deadline, false
	}
	for _, kind := range []series{s.disk, s.full} {
		if !kind.due(now) {
			continue
		}
		if latest := kind.next().Add(kind.interval / 2); !due || latest.Before(deadline) {
			deadline, due = latest, true
		}
	}
	return deadline, due
}

// finish moves the schedule on after a tick.
func (s *schedule) finish(tick attempt, now time.Time) {
	s.running, s.stale = false, true
	kind := &s.disk
	if tick.full {
		kind = &s.full
	}
	switch tick.outcome {
	case postponed:
		s.retryAt = now.Add(min(kind.interval/10, maxRetryDelay))
	case failed:
		// After a failed full tick, the disk tick is still due and may work.
		kind.advance(tick.began)
	case upToDate:
		kind.advance(tick.began)
		s.disk.advance(tick.began)
	}
}

func (s *series) due(now time.Time) bool { return s.interval > 0 && !s.next().After(now) }

func (s *series) next() time.Time {
	if s.stretched && s.ticked {
		return s.last.Add(s.interval)
	}
	into := (uint64(s.last.UnixNano()) + s.phase) % uint64(s.interval)
	return s.last.Add(s.interval - time.Duration(into))
}

func (s *series) advance(to time.Time) { s.last, s.ticked = to, true }
