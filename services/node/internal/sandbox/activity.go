package sandbox

import (
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// activity tracks what a sandbox has been doing, to decide whether it is idle and whether
// its memory has changed. Sandbox.mu guards it.
type activity struct {
	cpu    cpuMeter
	frozen bool
	// calls counts the relayed calls in flight.
	calls      int
	callsEnded uint64
	// requestInFlight is true while the gateway is serving a request from the guest.
	requestInFlight bool
	// idleSince is when the last call, request or pause ended.
	idleSince time.Time

	diskWrites changeTracker
	pending    pendingWork

	quiescence quiescence
	lastPause  time.Duration
}

// quiescence says since when a guest is known to have had no process and no call. Only a
// call can end a quiet period, because there is no process that could start anything.
type quiescence int

const (
	notQuiet quiescence = iota
	quietSinceFlush
	quietSinceFreeze
	quietSinceSnapshot
)

func (s *Sandbox) updateActivity(update func(*activity)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	update(&s.activity)
}

// memoryChanged reports whether the guest may have done anything since its last
// full snapshot, or else since it was bound.
func (s *Sandbox) memoryChanged() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.activity.quiescence != quietSinceSnapshot
}

// quietPeriod returns a number that identifies the guest's current quiet period, or zero if
// the guest is not known to be quiet.
func (s *Sandbox) quietPeriod() uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.activity.quiescence == notQuiet {
		return 0
	}
	return s.activity.callsEnded + 1
}

// fullSnapshotTaken records a full snapshot. pause is zero if the sandbox was already paused.
func (a *activity) fullSnapshotTaken(pause time.Duration) {
	if a.quiescence == quietSinceFreeze {
		a.quiescence = quietSinceSnapshot
	}
	if pause > 0 {
		a.lastPause = pause
	}
}

func (a *activity) bind(noProcesses bool) {
	if a.resetIdle(); noProcesses {
		a.quiescence = quietSinceSnapshot
	}
}

// flushed records a flush. noProcesses is true if the guest had no process and no call has
// ended since the flush began.
func (a *activity) flushed(noProcesses bool) {
	if noProcesses && a.calls == 0 {
		a.quiescence = max(a.quiescence, quietSinceFlush)
	} else {
		a.quiescence = notQuiet
	}
}

func (a *activity) freeze() {
	if a.quiescence == quietSinceFlush {
		a.quiescence = quietSinceFreeze
	}
	if !a.frozen {
		a.frozen = true
		a.cpu.beginExclusion()
	}
}

func (a *activity) thaw() {
	if a.frozen {
		a.frozen = false
		a.cpu.endExclusion()
	}
}

func (a *activity) beginCall() {
	a.calls++
	a.quiescence = notQuiet
}

func (a *activity) endCall() {
	a.calls--
	a.callsEnded++
	a.resetIdle()
}

func (a *activity) setRequestInFlight(requestInFlight bool) {
	if a.requestInFlight && !requestInFlight {
		a.resetIdle()
	}
	a.requestInFlight = requestInFlight
}

func (a *activity) resetIdle() {
	a.idleSince = time.Now()
	a.cpu.expectWork()
}

// idleFor is how long the sandbox is known to have been idle.
func (a *activity) idleFor() time.Duration {
	a.cpu.sample()
	if a.calls > 0 || a.requestInFlight {
		return 0
	}
	return max(0, a.cpu.evaluatedAt.Sub(a.lastActive()))
}

func (a *activity) lastActive() time.Time {
	return slices.MaxFunc([]time.Time{a.idleSince, a.cpu.lastBusy, a.diskWrites.lastChange}, time.Time.Compare)
}

func (a *activity) describe(schedule *coppicev1.SnapshotSchedule) *coppicev1.Activity {
	now := &coppicev1.Activity{IdleFor: durationpb.New(a.idleFor())}
	if now.Cpus = a.cpu.cpus; a.cpu.busy {
		now.AwakeReasons = append(now.AwakeReasons, coppicev1.AwakeReason_AWAKE_REASON_CPU)
	}
	if a.calls > 0 {
		now.AwakeReasons = append(now.AwakeReasons, coppicev1.AwakeReason_AWAKE_REASON_CLIENT)
	}
	if a.requestInFlight {
		now.AwakeReasons = append(now.AwakeReasons, coppicev1.AwakeReason_AWAKE_REASON_REQUEST)
	}
	if a.diskWrites.recent() {
		now.AwakeReasons = append(now.AwakeReasons, coppicev1.AwakeReason_AWAKE_REASON_DISK)
	}
	if a.lastPause > 0 {
		now.LastPause = durationpb.New(a.lastPause)
	}
	now.FullInterval = a.fullInterval(schedule)
	return now
}

// fullInterval is the schedule's interval between full snapshots, lengthened if necessary to
// keep their pauses within the pause budget.
func (a *activity) fullInterval(schedule *coppicev1.SnapshotSchedule) *durationpb.Duration {
	interval := schedule.GetFullInterval().AsDuration()
	if budget := schedule.GetPauseBudget(); interval > 0 && budget > 0 {
		interval = max(interval, time.Duration(float64(a.lastPause)/budget))
	}
	return durationpb.New(interval)
}
