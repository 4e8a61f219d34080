// Package retention says which of a session's snapshots have had their time, and
// which belong in the chunk store.
package retention

import (
	"slices"
	"time"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	day  = 24 * time.Hour
	week = 7 * day

	// maxDense bounds what is kept for being recent, however fast snapshots come.
	maxDense = 1000
	// shield is how long a snapshot is safe once a fork or a reader has picked it.
	shield = 10 * time.Minute
)

// policy keeps everything for a while, and then one snapshot a slot.
type policy struct {
	dense time.Duration
	// leftovers is for what a crash or a rollback left behind: nothing else holds
	// that work.
	leftovers time.Duration
	tiers     []tier
}

// tier keeps one snapshot of every slot, up to an age. Slots are fixed on the clock
// and each tier's are made of the last one's, so what is kept does not depend on
// when it was thinned.
type tier struct{ upTo, slot time.Duration }

var (
	roomy    = policy{dense: time.Hour, leftovers: day, tiers: []tier{{day, 10 * time.Minute}, {week, 2 * time.Hour}}}
	squeezed = policy{dense: 2 * time.Minute, leftovers: time.Hour, tiers: []tier{{time.Hour, 10 * time.Minute}, {day, 2 * time.Hour}, {week, day}}}
	bare     = policy{leftovers: shield}
)

// History is snapshots of one session, newest first.
type History []*recordv1.Snapshot

// Expired returns the snapshots that neither their age nor a caller gives a reason
// to keep. pressure is that on the disk that a snapshot takes space on.
func (h History) Expired(now time.Time, pressure func(*recordv1.Snapshot) nodev1.Pressure) History {
	automatic := slices.DeleteFunc(slices.Clone(h), Requested)
	keptRoomy, keptSqueezed, keptBare := roomy.keeps(now, automatic), squeezed.keeps(now, automatic), bare.keeps(now, automatic)
	return slices.DeleteFunc(automatic, func(s *recordv1.Snapshot) bool {
		switch level := pressure(s); {
		case now.Sub(s.GetUseTime().AsTime()) < shield:
			return true
		case level == nodev1.Pressure_PRESSURE_UNSPECIFIED:
			return keptRoomy[s]
		case level == nodev1.Pressure_PRESSURE_CRITICAL && !Stored(s):
			return keptBare[s]
		default:
			return keptSqueezed[s]
		}
	})
}

func (p policy) keeps(now time.Time, history History) map[*recordv1.Snapshot]bool {
	type slot struct {
		tier  int
		start time.Time
	}
	kept, best := map[*recordv1.Snapshot]bool{}, map[slot]*recordv1.Snapshot{}
	var recent, leftovers int
	for _, s := range history {
		age, sinceLeft := now.Sub(Time(s)), now.Sub(left(s))
		if leftover(s) && sinceLeft < p.leftovers && leftovers < maxDense {
			kept[s], leftovers = true, leftovers+1
		} else if sinceLeft < p.dense && recent < maxDense {
			kept[s], recent = true, recent+1
		} else if slices.ContainsFunc(p.tiers, func(t tier) bool { return sinceLeft < t.upTo && age-sinceLeft >= t.slot }) {
			// It is the only one of some slot, having stood for all of it.
			kept[s] = true
		} else if i := slices.IndexFunc(p.tiers, func(t tier) bool { return age < t.upTo }); i >= 0 {
			// The newest wins, since that is how the session was left, perhaps for days.
			if at := (slot{i, Time(s).Truncate(p.tiers[i].slot)}); best[at] == nil || (Full(s) && !Full(best[at])) {
				best[at] = s
			}
		}
	}
	for _, s := range best {
		kept[s] = true
	}
	return kept
}

// ToStore returns the snapshots that are due for the chunk store, oldest first. On
// its node a full one costs all of its memory, and a disk one only what changed.
func (h History) ToStore(now time.Time) History {
	const (
		localFulls = 2
		fullAfter  = 5 * time.Minute
	)
	// By then it is settled which disk snapshots outlast the dense hour.
	diskAfter := roomy.dense + roomy.tiers[0].slot

	var due History
	fulls := 0
	for _, s := range h {
		age := now.Sub(Time(s))
		if Full(s) {
			fulls++
		}
		if !Stored(s) && (age >= diskAfter || (Full(s) && (fulls > localFulls || age >= fullAfter))) {
			due = append(due, s)
		}
	}
	slices.Reverse(due)
	return due
}

// JustUsed reports whether a snapshot was picked so recently that its protection need not be renewed.
func JustUsed(s *recordv1.Snapshot, now time.Time) bool {
	return now.Sub(s.GetUseTime().AsTime()) < shield/10
}

// Requested reports whether a caller asked for a snapshot. Only a caller removes it.
func Requested(s *recordv1.Snapshot) bool {
	return s.GetSnapshot().GetCause() == coppicev1.SnapshotCause_SNAPSHOT_CAUSE_REQUEST
}

func leftover(s *recordv1.Snapshot) bool {
	cause := s.GetSnapshot().GetCause()
	return s.GetDetour() != nil || s.GetCrashTime() != nil || cause == coppicev1.SnapshotCause_SNAPSHOT_CAUSE_CRASH || cause == coppicev1.SnapshotCause_SNAPSHOT_CAUSE_ROLLBACK
}

// left is when a snapshot stopped being how its session was, which for one that
// slept is long after it was taken.
func left(s *recordv1.Snapshot) time.Time {
	return slices.MaxFunc([]time.Time{Time(s), s.GetLeaveTime().AsTime(), s.GetDetour().GetTime().AsTime(), s.GetCrashTime().AsTime()}, time.Time.Compare)
}

// Full reports whether a snapshot has memory.
func Full(s *recordv1.Snapshot) bool {
	return s.GetSnapshot().GetKind() == coppicev1.SnapshotKind_SNAPSHOT_KIND_FULL
}

// Stored reports whether a snapshot is in object storage.
func Stored(s *recordv1.Snapshot) bool {
	return s.GetSnapshot().GetDurability() == coppicev1.Durability_DURABILITY_STORED
}

// Time is when a snapshot was taken.
func Time(s *recordv1.Snapshot) time.Time { return s.GetSnapshot().GetCreateTime().AsTime() }
