package sandbox

import (
	"context"
	"errors"
	"time"
)

// tickDelayAfterPause keeps a tick from getting between the pause of a suspend or a rollback and
// its snapshot, where it would only make the caller wait.
const tickDelayAfterPause = time.Second

// ErrTickPostponed means that the sandbox cannot be ticked now. It is not a failure.
var ErrTickPostponed = errors.New("the tick was postponed")

// TickIntervals is how often a sandbox is ticked. Zero means never.
type TickIntervals struct {
	Disk, Full time.Duration
	// Stretched means that the pause budget has made Full longer than the schedule asks.
	Stretched bool
}

// TickIntervals returns the current intervals. Unlike Status, it measures nothing.
func (s *Sandbox) TickIntervals() TickIntervals {
	s.mu.Lock()
	defer s.mu.Unlock()
	schedule := s.record.GetSandbox().GetSchedule()
	full := s.activity.fullInterval(schedule).AsDuration()
	return TickIntervals{Disk: schedule.GetDiskInterval().AsDuration(), Full: full, Stretched: full > schedule.GetFullInterval().AsDuration()}
}

// Tick is Capture for an automatic snapshot. No scheduler has asked for it, so it leaves alone a
// sandbox that has ended or may no longer be this node's, and it never uses the volume's reserve
// for memory.
func (s *Sandbox) Tick(ctx context.Context, snapshotID string, full bool) error {
	s.opMu.Lock()
	defer s.opMu.Unlock()
	s.mu.Lock()
	justPaused := s.record.GetSandbox().GetState() == paused && time.Since(s.pauseTime) < tickDelayAfterPause
	s.mu.Unlock()
	if justPaused || s.lifetime.Err() != nil || s.fenced.Load() || s.pausedSinceFullSnapshot() {
		return ErrTickPostponed
	}
	if full {
		if err := s.host.Volume.CheckFreeSpace(); err != nil {
			return err
		}
	}
	_, err := s.capture(ctx, s.host.Volume.Snapshot(s.Ref().GetSessionId(), snapshotID), captureOptions{full: full, tickID: snapshotID})
	if errors.Is(err, errFenced) || (err != nil && s.lifetime.Err() != nil) {
		return ErrTickPostponed
	}
	return err
}
