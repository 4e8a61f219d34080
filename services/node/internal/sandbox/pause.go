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

// maxObstacle is how many characters are kept of a guest's reason not to be saved.
const maxObstacle = 512

// Pause flushes and freezes the sandbox, unless a later step has been heard of.
func (s *Sandbox) Pause(step uint64) error { return s.PauseIfIdle(s.life, step, 0) }

// PauseIfIdle is Pause, but lets a sandbox run on that has been idle for less
// than idleFor. A call that arrives meanwhile either keeps it running, or finds
// it paused.
func (s *Sandbox) PauseIfIdle(caller context.Context, step uint64, idleFor time.Duration) error {
	return s.change(step, func() error {
		obstacle := s.flushForCheckpoint()
		if s.heldByFence() {
			return errFenced
		}
		s.steering.Lock()
		defer s.steering.Unlock()
		// Recorded first: a node that dies here must not thaw the sandbox when
		// it adopts it, as a suspend may be counting on the pause.
		if err := s.recordPause(step, idleFor, obstacle); err != nil {
			return err
		}
		return s.freeze(s.lifeFor(caller))
	})
}

// flushForCheckpoint is flush, and returns the guest's reason why its memory cannot be
// saved, if it has one. For a paused guest, that is the reason it gave at its pause.
func (s *Sandbox) flushForCheckpoint() string {
	flushed := s.flushWith(&guestv1.FlushRequest{ForCheckpoint: true})
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.record.GetSandbox().GetState() == paused {
		return s.record.GetCheckpointObstacle()
	}
	// The text ends up in errors and events, and the guest may be hostile.
	printable := strings.Join(strings.FieldsFunc(flushed.GetCheckpointObstacle(), unicode.IsControl), " ")
	return fmt.Sprintf("%.*s", maxObstacle, printable)
}

func (s *Sandbox) recordPause(step uint64, idleFor time.Duration, obstacle string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.record.GetSandbox().GetState() == running && s.activity.idleFor() < idleFor {
		return status.Errorf(codes.Canceled, "the sandbox has not been idle for %s", idleFor)
	}
	s.record.CheckpointObstacle = obstacle
	return s.setStateLocked(paused, step, "")
}

// Hold freezes a running sandbox on the node's own account, and reports whether it
// did. It neither flushes the guest nor waits for a sandbox that is being changed.
func (s *Sandbox) Hold(reason string) bool {
	if !s.steering.TryLock() {
		return false
	}
	defer s.steering.Unlock()
	if s.Status().GetState() != running {
		return false
	}
	if s.freeze(s.life) != nil {
		s.note((*activity).thaw)
		return false
	}
	s.tolerate("record its pause", s.setState(paused, s.record.GetStep(), reason))
	slog.Warn("paused a sandbox", "sandbox", s.id, "reason", reason)
	s.host.Notify()
	return true
}

// Resume thaws the sandbox, unless a later step has been heard of.
func (s *Sandbox) Resume(caller context.Context, step uint64) error {
	return s.change(step, func() error {
		s.steering.Lock()
		defer s.steering.Unlock()
		if err := s.thaw(s.lifeFor(caller)); err != nil {
			return err
		}
		// It runs, even if a full disk keeps that from its record.
		s.tolerate("record its resume", s.setState(running, step, ""))
		return nil
	})
}

func (s *Sandbox) change(step uint64, do func() error) error {
	s.busy.Lock()
	defer s.busy.Unlock()
	s.mu.Lock()
	current := s.record.GetStep()
	s.mu.Unlock()
	if step < current {
		return status.Errorf(codes.Aborted, "step %d is stale: the sandbox is at step %d", step, current)
	}
	if s.life.Err() != nil {
		return context.Cause(s.life)
	}
	return s.explain(do())
}

func (s *Sandbox) freeze(life context.Context) error {
	s.note((*activity).freeze)
	_, err := s.host.Driver.Pause(life, &isolationv1.PauseRequest{Handle: s.record.GetHandle()})
	return err
}

func (s *Sandbox) thaw(life context.Context) error {
	if s.fenced.Load() {
		return nil
	}
	if _, err := s.host.Driver.Resume(life, &isolationv1.ResumeRequest{Handle: s.record.GetHandle()}); err != nil {
		return err
	}
	s.note((*activity).thaw)
	s.mu.Lock()
	s.record.CheckpointObstacle = ""
	s.mu.Unlock()
	// Only a guest with a kernel of its own has a clock of its own.
	if s.host.Driver.GetGuestKernel() {
		s.tolerate("set the clock", s.setClock(life))
	}
	return nil
}
