package sandbox

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"time"
	"unicode"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

// maxObstacleLength limits the characters kept of a guest's reason why its memory cannot be saved.
const maxObstacleLength = 512

// Pause flushes and freezes the sandbox. It refuses a step that is older than the last one.
//
// A running sandbox that has been idle for less than minIdle keeps running, and Pause fails
// with Canceled. A call that arrives during the pause either cancels it or finds the
// sandbox paused.
func (s *Sandbox) Pause(caller context.Context, step uint64, minIdle time.Duration) error {
	return s.runStep(step, func() error {
		obstacle := s.flushForCheckpoint()
		if s.blockedByFence() {
			return errFenced
		}
		s.freezeMu.Lock()
		defer s.freezeMu.Unlock()
		// Record the pause before freezing. If the service dies in between, it must not thaw
		// the sandbox when it adopts it, because a suspend may depend on the pause.
		if err := s.recordPause(step, minIdle, obstacle); err != nil {
			return err
		}
		return s.freeze(s.operationContext(caller))
	})
}

// flushForCheckpoint flushes the guest, and returns its reason, if any, why its memory cannot
// be saved. For a paused guest, that is the reason it gave when it was paused.
func (s *Sandbox) flushForCheckpoint() (obstacle string) {
	flushed := s.flushGuest(&guestv1.FlushRequest{ForCheckpoint: true})
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.record.GetSandbox().GetState() == paused {
		return s.record.GetCheckpointObstacle()
	}
	// The text ends up in errors and events, and the guest may be hostile.
	printable := strings.Join(strings.FieldsFunc(flushed.GetCheckpointObstacle(), unicode.IsControl), " ")
	return fmt.Sprintf("%.*s", maxObstacleLength, printable)
}

func (s *Sandbox) recordPause(step uint64, minIdle time.Duration, obstacle string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.record.GetSandbox().GetState() == running && s.activity.idleFor() < minIdle {
		return status.Errorf(codes.Canceled, "the sandbox has not been idle for %s", minIdle)
	}
	s.record.CheckpointObstacle, s.pauseTime = obstacle, time.Now()
	return s.setStateLocked(paused, step, "")
}

// ForcePause pauses a running sandbox on the node's own initiative, and reports whether it
// did. It does not flush the guest, and gives up if the guest is being frozen or thawed.
func (s *Sandbox) ForcePause(reason string) bool {
	if !s.freezeMu.TryLock() {
		return false
	}
	defer s.freezeMu.Unlock()
	if s.State() != running {
		return false
	}
	if s.freeze(s.lifetime) != nil {
		s.updateActivity((*activity).thaw)
		return false
	}
	s.warnOnError("record the sandbox's pause", s.setState(paused, s.record.GetStep(), reason))
	slog.Warn("paused a sandbox", "sandbox", s.id, "reason", reason)
	s.host.RequestReport()
	return true
}

// Resume thaws the sandbox. It refuses a step that is older than the last one.
func (s *Sandbox) Resume(caller context.Context, step uint64) error {
	return s.runStep(step, func() error {
		s.freezeMu.Lock()
		defer s.freezeMu.Unlock()
		if err := s.thaw(s.operationContext(caller)); err != nil {
			return err
		}
		// The guest is running now, even if a full disk prevents recording that.
		s.warnOnError("record the sandbox's resume", s.setState(running, step, ""))
		return nil
	})
}

// runStep runs a pause or a resume, unless the step is stale or the sandbox has ended.
func (s *Sandbox) runStep(step uint64, do func() error) error {
	s.opMu.Lock()
	defer s.opMu.Unlock()
	s.mu.Lock()
	current := s.record.GetStep()
	s.mu.Unlock()
	if step < current {
		return status.Errorf(codes.Aborted, "step %d is stale: the sandbox is at step %d", step, current)
	}
	if s.lifetime.Err() != nil {
		return context.Cause(s.lifetime)
	}
	return s.explain(do())
}

func (s *Sandbox) freeze(ctx context.Context) error {
	s.updateActivity((*activity).freeze)
	_, err := s.host.Driver.Pause(ctx, &isolationv1.PauseRequest{Handle: s.record.GetHandle()})
	return err
}

// thaw leaves a fenced sandbox frozen. Unfence thaws it later.
func (s *Sandbox) thaw(ctx context.Context) error {
	if s.fenced.Load() {
		return nil
	}
	if _, err := s.host.Driver.Resume(ctx, &isolationv1.ResumeRequest{Handle: s.record.GetHandle()}); err != nil {
		return err
	}
	s.mu.Lock()
	s.activity.thaw()
	s.record.CheckpointObstacle = ""
	s.mu.Unlock()
	// Only a guest with its own kernel has its own clock, which stopped during the pause.
	if s.host.Driver.GetGuestKernel() {
		s.warnOnError("set the guest's clock", s.setClock(ctx))
	}
	return nil
}
