package sandbox

import (
	"log/slog"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/uptime"
)

var errFenced = status.Error(codes.Unavailable, "the node has frozen the sandbox until it hears from a scheduler")

// RenewLease lets a sandbox in a fleet run until the uptime leaseEnd. The gateway is told
// too, so that it cuts the sandbox's egress at that time even if this service hangs.
func (s *Sandbox) RenewLease(leaseEnd time.Duration) {
	s.leaseEnd.Store(int64(leaseEnd))
	select {
	case s.leaseRenewed <- struct{}{}:
	default:
	}
}

// LeaseExpired reports whether the time given to RenewLease has passed.
func (s *Sandbox) LeaseExpired() bool { return uptime.Now() >= time.Duration(s.leaseEnd.Load()) }

// Fence freezes the sandbox and cuts off its egress and its callers, because another node
// may be about to run its session. The recorded state does not change.
func (s *Sandbox) Fence() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.fenced.Swap(true) {
		return
	}
	// A report that overlaps a suspend or a move fences a sandbox that has already stopped,
	// which needs no warning.
	if s.whileRunning.Err() == nil {
		slog.Warn("freezing a sandbox that may no longer be this node's", "sandbox", s.id)
	}
	s.stopRunning()
	go s.detach()
	go s.applyFence()
}

// Unfence reverses Fence.
func (s *Sandbox) Unfence() {
	if s.fenced.Swap(false) {
		go s.applyFence()
	}
}

// blockedByFence reports whether the guest is recorded as running but takes no calls, and so
// cannot be flushed.
func (s *Sandbox) blockedByFence() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.record.GetSandbox().GetState() == running && s.whileRunning.Err() != nil && s.lifetime.Err() == nil
}

// applyFence freezes or thaws the guest to match s.fenced, and retries until that succeeds.
// It waits for a full snapshot in progress, which leaves a fenced sandbox frozen.
func (s *Sandbox) applyFence() {
	for !s.tryApplyFence() && rpc.Sleep(s.lifetime, time.Second) == nil {
		slog.Warn("trying again to freeze or thaw a sandbox", "sandbox", s.id)
	}
}

func (s *Sandbox) tryApplyFence() (done bool) {
	s.freezeMu.Lock()
	defer s.freezeMu.Unlock()
	if s.State() != running {
		return true
	}
	if s.fenced.Load() {
		return s.freeze(s.lifetime) == nil
	}
	if s.thaw(s.lifetime) != nil {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.acceptCallsLocked()
	return true
}
