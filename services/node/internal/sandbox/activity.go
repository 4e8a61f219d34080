package sandbox

import (
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// activity is what a sandbox has been doing. Sandbox.mu guards it.
type activity struct {
	cpu    cpuMeter
	frozen bool
	// calls counts the relayed calls in flight.
	calls      int
	callsEnded uint64
	// requesting says that the gateway has a request of the guest's in flight.
	requesting bool
	// stirred is when a call, a request or a sleep last ended.
	stirred time.Time

	// disk is when the guest was last found to have written.
	disk    change
	pending pendingWork

	stillness stillness
	lastPause time.Duration
}

// stillness is since when a guest is known to have had no process and no call.
// Only a call can end that, since nothing is there to start anything.
type stillness int

const (
	notStill stillness = iota
	stillSinceFlush
	stillSinceFreeze
	stillSinceSnapshot
)

// note changes the sandbox's activity.
func (s *Sandbox) note(change func(*activity)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change(&s.activity)
}

// memoryChanged reports whether the guest may have done anything since its last
// full snapshot, or else since it was bound.
func (s *Sandbox) memoryChanged() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.activity.stillness != stillSinceSnapshot
}

// rest tells apart the spans in which the guest is known to be still, and is zero outside them.
func (s *Sandbox) rest() uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.activity.stillness == notStill {
		return 0
	}
	return s.activity.callsEnded + 1
}

// noteFullSnapshot is told of each full snapshot, and of how long it paused a
// sandbox that ran.
func (s *Sandbox) noteFullSnapshot(pause time.Duration) {
	s.note(func(a *activity) {
		if a.stillness == stillSinceFreeze {
			a.stillness = stillSinceSnapshot
		}
		if pause > 0 {
			a.lastPause = pause
		}
	})
}

func (a *activity) bind(alone bool) {
	if a.stir(); alone {
		a.stillness = stillSinceSnapshot
	}
}

// flushed is told whether the guest had no process, with no call having ended since.
func (a *activity) flushed(alone bool) {
	if alone && a.calls == 0 {
		a.stillness = max(a.stillness, stillSinceFlush)
	} else {
		a.stillness = notStill
	}
}

func (a *activity) freeze() {
	if a.stillness == stillSinceFlush {
		a.stillness = stillSinceFreeze
	}
	if !a.frozen {
		a.frozen = true
		a.cpu.excuse()
	}
}

func (a *activity) thaw() {
	if a.frozen {
		a.frozen = false
		a.cpu.resume()
	}
}

func (a *activity) beginCall() {
	a.calls++
	a.stillness = notStill
}

func (a *activity) endCall() {
	a.calls--
	a.callsEnded++
	a.stir()
}

func (a *activity) setRequesting(requesting bool) {
	if a.requesting && !requesting {
		a.stir()
	}
	a.requesting = requesting
}

// stir starts the idle time anew.
func (a *activity) stir() {
	a.stirred = time.Now()
	a.cpu.expectWork()
}

// idleFor is how long the sandbox is known to have been idle.
func (a *activity) idleFor() time.Duration {
	a.cpu.sample()
	if a.calls > 0 || a.requesting {
		return 0
	}
	return max(0, a.cpu.judged.Sub(a.lastActive()))
}

func (a *activity) lastActive() time.Time {
	return slices.MaxFunc([]time.Time{a.stirred, a.cpu.worked, a.disk.seen}, time.Time.Compare)
}

func (a *activity) describe(schedule *coppicev1.SnapshotSchedule) *coppicev1.Activity {
	now := &coppicev1.Activity{IdleFor: durationpb.New(a.idleFor())}
	if now.Cpus = a.cpu.cpus; a.cpu.working {
		now.AwakeReasons = append(now.AwakeReasons, coppicev1.AwakeReason_AWAKE_REASON_CPU)
	}
	if a.calls > 0 {
		now.AwakeReasons = append(now.AwakeReasons, coppicev1.AwakeReason_AWAKE_REASON_CLIENT)
	}
	if a.requesting {
		now.AwakeReasons = append(now.AwakeReasons, coppicev1.AwakeReason_AWAKE_REASON_REQUEST)
	}
	if a.disk.recent() {
		now.AwakeReasons = append(now.AwakeReasons, coppicev1.AwakeReason_AWAKE_REASON_DISK)
	}
	if a.lastPause > 0 {
		now.LastPause = durationpb.New(a.lastPause)
	}
	now.FullInterval = a.fullInterval(schedule)
	return now
}

// fullInterval is the schedule's, stretched to fit the pause budget.
func (a *activity) fullInterval(schedule *coppicev1.SnapshotSchedule) *durationpb.Duration {
	interval := schedule.GetFullInterval().AsDuration()
	if budget := schedule.GetPauseBudget(); interval > 0 && budget > 0 {
		interval = max(interval, time.Duration(float64(a.lastPause)/budget))
	}
	return durationpb.New(interval)
}
