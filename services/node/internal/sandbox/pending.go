package sandbox

import (
	"context"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	noReason    = coppicev1.AwakeReason_AWAKE_REASON_UNSPECIFIED
	timerReason = coppicev1.AwakeReason_AWAKE_REASON_TIMER
	// unknownReason is reported for a guest that does not say what it is waiting for.
	unknownReason = coppicev1.AwakeReason_AWAKE_REASON_PROCESS

	// checkInterval is how long the result of a check is reused, except before an idle pause.
	checkInterval = time.Second
	// recentChange is how long a change is reported as a reason to stay awake. It is longer
	// than the default interval between ticks.
	recentChange = 15 * time.Second
	// A server's timeout of up to minServerTimeout expires within even the shortest idle time.
	minServerTimeout, maxServerTimeout = time.Second, time.Minute
)

// changeTracker records when a sampled value last changed.
type changeTracker struct {
	lastChange time.Time
	// spontaneous is true if no call can have caused the change.
	spontaneous bool
	// callsEnded is activity.callsEnded at the last sample.
	callsEnded uint64
}

// sample records whether the value has changed. A change in a quiet guest is ignored.
func (c *changeTracker) sample(changed bool, a *activity) {
	if changed && a.quiescence == notQuiet {
		c.lastChange, c.spontaneous = time.Now(), a.calls == 0 && a.callsEnded == c.callsEnded
	}
	c.callsEnded = a.callsEnded
}

func (c *changeTracker) recent() bool {
	return c.spontaneous && time.Since(c.lastChange) < recentChange
}

// pendingWork tracks work that uses neither CPU nor disk, such as a timer or a connection.
type pendingWork struct {
	traffic      changeTracker
	trafficCount uint64

	// reason and process are the result of the last check. foundAt is when a check last found work.
	reason  coppicev1.AwakeReason
	process string
	foundAt time.Time
	// From watchFrom to watchUntil, the node waits for a server's timeout to expire.
	watchFrom, watchUntil time.Time
}

// CheckActivity refreshes what Status reports about disk writes and, if requested, about
// pending work. Status cannot find those out itself, because that disturbs the guest.
func (s *Sandbox) CheckActivity(req *nodev1.CheckActivityRequest) {
	if req.GetBeforeSleep() {
		s.checkMu.Lock()
	} else if !s.checkMu.TryLock() {
		return
	}
	defer s.checkMu.Unlock()
	if !req.GetBeforeSleep() && time.Since(s.lastCheck) < checkInterval || !req.GetEvenIfBusy() && !s.seemsIdle() {
		return
	}
	defer func() { s.lastCheck = time.Now() }()

	if _, err := s.Changes(); err != nil {
		s.warnOnError("check the sandbox for disk writes", err)
	}
	if req.GetPendingWork() {
		found := s.findPendingWork()
		s.updateActivity(func(a *activity) { a.recordPending(found, req.GetBeforeSleep()) })
	}
}

// seemsIdle reports whether the sandbox is running with no call, request or CPU load.
func (s *Sandbox) seemsIdle() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	a := &s.activity
	if s.whileRunning.Err() == nil && a.calls == 0 && !a.requestInFlight && !a.cpu.busy {
		return true
	}
	a.pending.reason, a.pending.process = noReason, ""
	return false
}

func (s *Sandbox) findPendingWork() (found *guestv1.FindPendingWorkResponse) {
	if s.quietPeriod() != 0 {
		return nil // It has no process. This also works for the last release's daemon, which lacks the call.
	}
	s.mu.Lock()
	whileRunning := s.whileRunning
	s.mu.Unlock()
	err := s.control(whileRunning, func(ctx context.Context, guest guestv1.ControlServiceClient) (err error) {
		found, err = guest.FindPendingWork(ctx, &guestv1.FindPendingWorkRequest{})
		return err
	})
	known := []coppicev1.AwakeReason{noReason, timerReason, coppicev1.AwakeReason_AWAKE_REASON_CONNECTION, unknownReason}
	if err != nil || !slices.Contains(known, found.GetReason()) {
		return &guestv1.FindPendingWorkResponse{Reason: unknownReason}
	}
	return found
}

func (a *activity) recordTraffic(count uint64) {
	a.pending.traffic.sample(count != a.pending.trafficCount, a)
	a.pending.trafficCount = count
}

func (a *activity) recordPending(found *guestv1.FindPendingWorkResponse, beforeSleep bool) {
	p, now := &a.pending, time.Now()
	if p.reason, p.process = found.GetReason(), fmt.Sprintf("%.100s", found.GetProcess()); p.reason != noReason {
		p.foundAt = now
		return
	}
	// A server that waits with a timeout may be waiting to run a job. Once in each idle period,
	// keep the sandbox awake until the timeout expires, so that the next check sees any job.
	timeout := min(found.GetServerTimeout().AsDuration(), maxServerTimeout)
	if watched := p.watchFrom.After(a.lastWork()); beforeSleep && timeout > minServerTimeout && !watched {
		p.watchFrom, p.watchUntil = now, now.Add(timeout+minServerTimeout)
	}
}

// lastWork is when the sandbox was last seen to have work of any kind.
func (a *activity) lastWork() time.Time {
	return slices.MaxFunc([]time.Time{a.lastActive(), a.pending.traffic.lastChange, a.pending.foundAt}, time.Time.Compare)
}

func (a *activity) describePending() *nodev1.PendingWork {
	p := &a.pending
	now := &nodev1.PendingWork{IdleFor: durationpb.New(min(a.idleFor(), time.Since(a.lastWork()))), Process: p.process}
	if p.traffic.recent() {
		now.Reasons = append(now.Reasons, coppicev1.AwakeReason_AWAKE_REASON_TRAFFIC)
	}
	if p.reason != noReason {
		now.Reasons = append(now.Reasons, p.reason)
	} else if time.Now().Before(p.watchUntil) {
		now.Reasons, now.IdleFor = append(now.Reasons, timerReason), durationpb.New(0)
	}
	return now
}
