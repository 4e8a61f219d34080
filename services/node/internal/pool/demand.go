package pool

import (
	"cmp"
	"maps"
	"slices"
	"time"
)

const (
	// demandPeriod is how long starts are counted before the pool shrinks to them.
	demandPeriod = time.Minute
	// keepLastFor is how long after its last use a source keeps one sandbox.
	keepLastFor = 15 * time.Minute
	// pinRetryDelay is how long a pinned source rests after a refill has failed.
	pinRetryDelay = 30 * time.Second
	// maxEmpty is the most empty sandboxes of one size. A miss that repeats is better served by warm ones.
	maxEmpty = 4
)

// demand decides how many warm sandboxes of each source to keep. Each miss adds one, and they
// are dropped again after a period with fewer starts.
type demand struct {
	// defaultSource always has at least minimum. spare is how many the misses may add, over all sources.
	defaultSource  source
	minimum, spare int
	sources        map[source]*usage
}

type usage struct {
	// pinned is the operator's number, and extra what misses have added to it.
	pinned, extra int
	// starts counts those in this period.
	starts  int
	lastUse time.Time
	// bytes is the memory that one sandbox takes, or zero until one has been launched.
	bytes     uint64
	restUntil time.Time
}

func newDemand(size, growth int) demand {
	return demand{minimum: size, spare: size * (growth - 1), sources: map[source]*usage{}}
}

func (d *demand) of(from source) *usage {
	if d.sources[from] == nil {
		d.sources[from] = &usage{}
	}
	return d.sources[from]
}

func (d *demand) recordHit(from source, now time.Time) {
	u := d.of(from)
	u.starts, u.lastUse = u.starts+1, now
}

// recordMiss adds a sandbox, except for the first start from a source that is rarely used twice.
func (d *demand) recordMiss(from source, now time.Time, bytes uint64, oneOff bool) {
	u := d.of(from)
	if !oneOff || !u.lastUse.IsZero() {
		u.extra = min(u.extra+1, d.spare)
	}
	if from.empty {
		u.extra = min(u.extra, maxEmpty)
	}
	u.starts, u.lastUse, u.bytes = u.starts+1, now, bytes
}

// recordFailure stops a source's refills until its next miss, or for a while if it is always wanted.
func (d *demand) recordFailure(from source, now time.Time) {
	u := d.of(from)
	if u.extra, u.restUntil = 0, now.Add(checkInterval); u.pinned > 0 {
		u.restUntil = now.Add(pinRetryDelay)
	}
}

func (d *demand) setPins(pins map[source]int) {
	for _, u := range d.sources {
		u.pinned = 0
	}
	for from, count := range pins {
		d.of(from).pinned = count
	}
}

func (d *demand) endPeriod(now time.Time) {
	for from, u := range d.sources {
		keep := u.starts
		if u.pinned == 0 && from != d.defaultSource {
			keep = max(keep, 1)
		}
		u.extra, u.starts = min(u.extra, keep), 0
		if u.pinned == 0 && now.Sub(u.lastUse) > keepLastFor {
			delete(d.sources, from)
		}
	}
}

// guaranteed is the part of the pool that needs no budget.
func (d *demand) guaranteed(from source) int {
	if from == d.defaultSource && from != (source{}) {
		return d.minimum
	}
	return 0
}

// wanted shares out a budget of memory. Pins come first. Then each source gets one sandbox before
// any gets another, the most recently used first.
func (d *demand) wanted(budget uint64) map[source]int {
	wanted := map[source]int{d.defaultSource: d.guaranteed(d.defaultSource)}
	order := slices.SortedFunc(maps.Keys(d.sources), func(a, b source) int {
		return cmp.Or(d.sources[b].lastUse.Compare(d.sources[a].lastUse), cmp.Compare(a.snapshotID, b.snapshotID))
	})
	share := func(limit int, asked func(*usage) int) {
		for round, granted := 0, true; granted; round++ {
			granted = false
			for _, from := range order {
				u := d.sources[from]
				// The first sandbox of a source tells how much the others take.
				if bytes := max(u.bytes, runtimeBytes); limit != 0 && round < asked(u) && bytes <= budget && (u.bytes > 0 || wanted[from] == 0) {
					wanted[from]++
					limit, budget, granted = limit-1, budget-bytes, true
				}
			}
		}
	}
	const noLimit = -1
	share(noLimit, func(u *usage) int { return u.pinned })
	share(d.spare, func(u *usage) int { return u.extra })
	return wanted
}
