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
	// unclearReason stands for a guest that cannot or will not say what it waits for.
	unclearReason = coppicev1.AwakeReason_AWAKE_REASON_PROCESS

	// checkInterval is how long a check serves callers who only look.
	checkInterval = time.Second
	// recentChange is how long a change is named as a reason. It outlasts a default tick.
	recentChange = 15 * time.Second
	// A server's timeout of up to minServerTimeout has expired within any idle time.
	minServerTimeout, maxServerTimeout = time.Second, time.Minute
)

// change is when something that the node samples was last found changed.
type change struct {
	seen time.Time
	// byItself says that no call can have caused it.
	byItself bool
	// callsEnded is that of the activity, at the last sample.
	callsEnded uint64
}

// sample is told whether the thing has changed. With no process left, it does not matter.
func (c *change) sample(changed bool, a *activity) {
	if changed && a.stillness == notStill {
		c.seen, c.byItself = time.Now(), a.calls == 0 && a.callsEnded == c.callsEnded
	}
	c.callsEnded = a.callsEnded
}

func (c *change) recent() bool { return c.byItself && time.Since(c.seen) < recentChange }

// pendingWork is what the node knows of work that uses no processor and no disk.
type pendingWork struct {
	traffic      change
	trafficCount uint64

	// reason and process are what the last check found, and foundAt is when one last found any.
	reason  coppicev1.AwakeReason
	process string
	foundAt time.Time
	// From watchFrom to watchUntil, the node waits for a server's timeout to expire.
	watchFrom, watchUntil time.Time
}

// CheckActivity brings up to date what Status says of disk writes, and if asked, of
// pending work. Neither can be known without disturbing the guest.
func (s *Sandbox) CheckActivity(req *nodev1.CheckActivityRequest) {
	if req.GetBeforeSleep() {
		s.checking.Lock()
	} else if !s.checking.TryLock() {
		return
	}
	defer s.checking.Unlock()
	if !req.GetBeforeSleep() && time.Since(s.checked) < checkInterval || !req.GetEvenIfBusy() && !s.seemsIdle() {
		return
	}
	defer func() { s.checked = time.Now() }()

	if _, err := s.Changes(); err != nil {
		s.tolerate("check it for disk writes", err)
	}
	if req.GetPendingWork() {
		found := s.findPendingWork()
		s.note(func(a *activity) { a.notePending(found, req.GetBeforeSleep()) })
	}
}

// seemsIdle reports whether the sandbox runs with nothing obvious to keep it awake.
func (s *Sandbox) seemsIdle() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	a := &s.activity
	if s.calls.Err() == nil && a.calls == 0 && !a.requesting && !a.cpu.working {
		return true
	}
	a.pending.reason, a.pending.process = noReason, ""
	return false
}

func (s *Sandbox) findPendingWork() (found *guestv1.FindPendingWorkResponse) {
	if s.rest() != 0 {
		return nil // It has no process, which an older daemon can say too.
	}
	s.mu.Lock()
	whileRunning := s.calls
	s.mu.Unlock()
	err := s.control(whileRunning, func(ctx context.Context, guest guestv1.ControlServiceClient) (err error) {
		found, err = guest.FindPendingWork(ctx, &guestv1.FindPendingWorkRequest{})
		return err
	})
	known := []coppicev1.AwakeReason{noReason, timerReason, coppicev1.AwakeReason_AWAKE_REASON_CONNECTION, unclearReason}
	if err != nil || !slices.Contains(known, found.GetReason()) {
		return &guestv1.FindPendingWorkResponse{Reason: unclearReason}
	}
	return found
}

func (a *activity) noteTraffic(count uint64) {
	a.pending.traffic.sample(count != a.pending.trafficCount, a)
	a.pending.trafficCount = count
}

func (a *activity) notePending(found *guestv1.FindPendingWorkResponse, beforeSleep bool) {
	p, now := &a.pending, time.Now()
	if p.reason, p.process = found.GetReason(), fmt.Sprintf("%.100s", found.GetProcess()); p.reason != noReason {
		p.foundAt = now
		return
	}
	// A server's timeout may be a job's. Once in each idle period, the sandbox stays
	// awake until it has expired, and the next check sees what came of it.
	timeout := min(found.GetServerTimeout().AsDuration(), maxServerTimeout)
	if watched := p.watchFrom.After(a.lastWork()); beforeSleep && timeout > minServerTimeout && !watched {
		p.watchFrom, p.watchUntil = now, now.Add(timeout+minServerTimeout)
	}
}

// lastWork is when the sandbox was last seen to have work of any kind.
func (a *activity) lastWork() time.Time {
	return slices.MaxFunc([]time.Time{a.lastActive(), a.pending.traffic.seen, a.pending.foundAt}, time.Time.Compare)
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
