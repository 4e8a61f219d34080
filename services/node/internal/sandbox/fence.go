package sandbox

import (
	"log/slog"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
)

var errFenced = status.Error(codes.Unavailable, "the node has frozen the sandbox until it hears from a scheduler")

// heldByFence reports whether the guest should run and does not, and so cannot be flushed.
func (s *Sandbox) heldByFence() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.record.GetSandbox().GetState() == running && s.calls.Err() != nil && s.life.Err() == nil
}

// Fence cuts off the sandbox's egress and callers, and freezes it, since another node
// may be about to run its session. Its state stays what the scheduler made it.
func (s *Sandbox) Fence() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.fenced.Swap(true) {
		return
	}
	// A report that crosses a suspend or a move disowns a sandbox that has already stopped.
	if s.calls.Err() == nil {
		slog.Warn("freezing a sandbox that may no longer be this node's", "sandbox", s.id)
	}
	s.endCalls()
	go s.detach()
	go s.followFence()
}

// Unfence reverses Fence.
func (s *Sandbox) Unfence() {
	if s.fenced.Swap(false) {
		go s.followFence()
	}
}

// followFence waits out a snapshot's pause, at the end of which a fenced sandbox is not thawed.
func (s *Sandbox) followFence() {
	for !s.tryFence() && rpc.Sleep(s.life, time.Second) == nil {
		slog.Warn("trying again to freeze or thaw a sandbox", "sandbox", s.id)
	}
}

func (s *Sandbox) tryFence() (done bool) {
	s.steering.Lock()
	defer s.steering.Unlock()
	if s.Status().GetState() != running {
		return true
	}
	if s.fenced.Load() {
		return s.freeze(s.life) == nil
	}
	if s.thaw(s.life) != nil {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.admitCalls()
	return true
}
