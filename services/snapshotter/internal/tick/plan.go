package tick

import (
	"crypto/sha256"
	"encoding/binary"
	"time"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

// plan is when one sandbox is to be ticked.
type plan struct {
	ref        *nodev1.SandboxRef
	disk, full series
	// ticking says that a tick is under way, and stale that one has ended since the
	// sandbox was last listed.
	ticking, stale bool
	// retry is when a tick that had to be put off is tried again.
	retry time.Time
}

// series is the ticks of one kind.
type series struct {
	// interval is zero for none.
	interval time.Duration
	// phase places the ticks in their intervals. Both kinds have the same, so that a
	// full tick falls on a disk tick.
	phase uint64
	// last is when the last tick began, or else when the sandbox was first seen.
	last   time.Time
	ticked bool
	// stretched says that the pause budget sets the interval. That changes with every
	// tick, so it counts from the last one.
	stretched bool
}

func newPlan(ref *nodev1.SandboxRef, now time.Time) *plan {
	hash := sha256.Sum256([]byte(ref.GetSessionId()))
	first := series{phase: binary.BigEndian.Uint64(hash[:]) >> 1, last: now}
	return &plan{ref: ref, disk: first, full: first}
}

func (p *plan) update(sandbox *nodev1.Sandbox) {
	wanted := sandbox.GetSchedule().GetFullInterval().AsDuration()
	p.disk.interval = sandbox.GetSchedule().GetDiskInterval().AsDuration()
	p.full.interval = sandbox.GetActivity().GetFullInterval().AsDuration()
	p.full.stretched, p.stale = p.full.interval > wanted, false
}

// due reports whether a tick is due, and how long it may wait. That is half an
// interval, which leaves the other half to take it in.
func (p *plan) due(now time.Time) (deadline time.Time, due bool) {
	if p.ticking || p.stale || now.Before(p.retry) {
		return deadline, false
	}
	for _, s := range []series{p.disk, p.full} {
		if !s.due(now) {
			continue
		}
		if latest := s.next().Add(s.interval / 2); !due || latest.Before(deadline) {
			deadline, due = latest, true
		}
	}
	return deadline, due
}

// settle enters what came of a tick.
func (p *plan) settle(done tick, now time.Time) {
	p.ticking, p.stale = false, true
	own := &p.disk
	if done.full {
		own = &p.full
	}
	switch done.outcome {
	case putOff:
		p.retry = now.Add(min(own.interval/10, maxRetryDelay))
	case failed:
		// A disk tick may work where a full one has not.
		own.advance(done.began)
	case covered:
		own.advance(done.began)
		p.disk.advance(done.began)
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
