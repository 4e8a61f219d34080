package autosnapshot

import (
	"context"
	"slices"
	"time"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

const (
	// The sandboxes are listed four times in the shortest interval, within these bounds. The
	// upper bound is the shortest interval that a new sandbox can have.
	minListEvery, maxListEvery = 250 * time.Millisecond, time.Second
	// stopTimeout is how long a stopping node waits for the ticks in progress.
	stopTimeout = time.Second
)

type outcome int

const (
	// upToDate means that a snapshot was taken, or that nothing had changed.
	upToDate outcome = iota
	postponed
	failed
)

// attempt is one try at a tick.
type attempt struct {
	schedule *schedule
	full     bool
	began    time.Time
	outcome  outcome
}

// timer starts each sandbox's ticks when they are due. Ticks run one at a time, and not while
// a sandbox is starting, except for those that have already waited for half their interval.
type timer struct {
	list func() (all []listed, starting uint32)
	tick func(ctx context.Context, key sandboxKey, full bool) outcome

	schedules map[sandboxKey]*schedule
	// starting counts the sandboxes that are starting, and running the ticks in progress.
	starting uint32
	running  int
	finished chan attempt
}

// run starts ticks until ctx ends.
func (t *timer) run(ctx context.Context) {
	t.finished = make(chan attempt)
	defer t.drain()
	polls := time.NewTicker(minListEvery)
	defer polls.Stop()
	for listedAt := (time.Time{}); ; {
		select {
		case now := <-polls.C:
			if now.Sub(listedAt) > t.listEvery()-minListEvery/2 {
				t.updateSchedules()
				listedAt = now
			}
		case tick := <-t.finished:
			t.running--
			tick.schedule.finish(tick, time.Now())
		case <-ctx.Done():
			return
		}
		t.startDue(ctx)
	}
}

// drain waits for the ticks in progress. A sandbox that the node leaves in the middle of a full
// snapshot stays frozen until the node is back.
func (t *timer) drain() {
	timeout := time.After(stopTimeout)
	for ; t.running > 0; t.running-- {
		select {
		case <-t.finished:
		case <-timeout:
			return
		}
	}
}

func (t *timer) updateSchedules() {
	sandboxes, starting := t.list()
	schedules := make(map[sandboxKey]*schedule, len(sandboxes))
	for _, sandbox := range sandboxes {
		// Paused sandboxes are ticked too, since they may have work from just before the pause.
		if sandbox.state == nodev1.SandboxState_SANDBOX_STATE_ENDED {
			continue
		}
		s := t.schedules[sandbox.key]
		if s == nil {
			s = newSchedule(sandbox.key.sessionID, time.Now())
		}
		s.update(sandbox.intervals)
		schedules[sandbox.key] = s
	}
	t.schedules, t.starting = schedules, starting
}

func (t *timer) listEvery() time.Duration {
	if t.starting > 0 {
		return minListEvery
	}
	every := maxListEvery
	for _, s := range t.schedules {
		for _, interval := range []time.Duration{s.disk.interval, s.full.interval} {
			if interval > 0 {
				every = min(every, interval/4)
			}
		}
	}
	return max(every, minListEvery)
}

// startDue starts due ticks, the earliest deadline first.
func (t *timer) startDue(ctx context.Context) {
	type dueTick struct {
		key      sandboxKey
		deadline time.Time
	}
	var queue []dueTick
	now := time.Now()
	for key, s := range t.schedules {
		if deadline, due := s.due(now); due {
			queue = append(queue, dueTick{key, deadline})
		}
	}
	slices.SortFunc(queue, func(a, b dueTick) int { return a.deadline.Compare(b.deadline) })
	for _, next := range queue {
		if (t.running > 0 || t.starting > 0) && now.Before(next.deadline) {
			return
		}
		s := t.schedules[next.key]
		s.running = true
		t.running++
		tick := attempt{schedule: s, full: s.full.due(now), began: now}
		go func() {
			tick.outcome = t.tick(ctx, next.key, tick.full)
			t.finished <- tick
		}()
	}
}
