package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/coppice/coppice/internal/rpc"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const reattachDelay = 200 * time.Millisecond

// Configure replaces the sandbox's egress rules and snapshot schedule, unless it already has
// that revision of the rules or a newer one.
func (s *Sandbox) Configure(rules *gatewayv1.Rules, schedule *coppicev1.SnapshotSchedule) error {
	s.egressMu.Lock()
	defer s.egressMu.Unlock()
	s.mu.Lock()
	if rules.GetRevision() > s.record.GetRules().GetRevision() {
		s.setRulesLocked(rules, schedule)
	}
	rules, err := s.record.GetRules(), s.saveLocked()
	s.mu.Unlock()

	if s.attachment != nil && s.attachment.Configure(s.lifetime, rules) != nil {
		// The old rules must not stay in force. The next attachment carries the new ones.
		s.attachment.Close()
	}
	return s.explain(err)
}

func (s *Sandbox) setRulesLocked(rules *gatewayv1.Rules, schedule *coppicev1.SnapshotSchedule) {
	s.record.Rules, s.record.Sandbox.RulesRevision, s.record.Sandbox.Schedule = rules, rules.GetRevision(), schedule
}

func (s *Sandbox) openListeners() (err error) {
	s.listeners, err = s.host.Network.Listen(s.id)
	return err
}

// keepAttached attaches the sandbox to the gateway, and reattaches it whenever the gateway
// restarts, until the sandbox ends.
func (s *Sandbox) keepAttached() {
	for warned := false; s.lifetime.Err() == nil; _ = rpc.Sleep(s.lifetime, reattachDelay) {
		if s.fenced.Load() {
			continue
		}
		attachment, err := s.attach()
		if err != nil {
			if !warned && s.lifetime.Err() == nil {
				slog.Warn("a sandbox has no egress until it is attached to the gateway", "sandbox", s.id, "error", err)
			}
			warned = true
			continue
		}
		warned = false
		whileAttached, detached := context.WithCancel(s.lifetime)
		if s.host.InFleet {
			go s.forwardLease(whileAttached, attachment)
		}
		s.trackRequests(attachment)
		detached()
		attachment.Close()
	}
}

func (s *Sandbox) attach() (_ Attachment, err error) {
	s.egressMu.Lock()
	defer s.egressMu.Unlock()
	s.attachment = nil
	if err := s.lifetime.Err(); err != nil {
		return nil, err
	}
	if s.fenced.Load() {
		return nil, errors.New("the sandbox is fenced")
	}
	// An adopted sandbox has no listeners yet.
	if s.listeners == nil {
		if err := s.openListeners(); err != nil {
			return nil, err
		}
	}
	s.attachment, err = s.listeners.Attach(s.record.GetRules(), s.gatewayLeaseEnd())
	return s.attachment, err
}

// gatewayLeaseEnd is zero, which means no limit, only outside a fleet.
func (s *Sandbox) gatewayLeaseEnd() time.Duration {
	if !s.host.InFleet {
		return 0
	}
	return max(time.Duration(s.leaseEnd.Load()), 1)
}

// forwardLease passes each lease renewal to the gateway, until ctx or the attachment ends.
func (s *Sandbox) forwardLease(ctx context.Context, attachment Attachment) {
	for attachment.RenewLease(s.gatewayLeaseEnd()) == nil {
		select {
		case <-s.leaseRenewed:
		case <-ctx.Done():
			return
		}
	}
}

// trackRequests records whether the guest has requests in flight, until the attachment ends.
func (s *Sandbox) trackRequests(attachment Attachment) {
	defer s.updateActivity(func(a *activity) { a.setRequestInFlight(false) })
	for {
		inFlight, err := attachment.NextState()
		if err != nil {
			return
		}
		s.updateActivity(func(a *activity) { a.setRequestInFlight(inFlight) })
	}
}

// resetConnections resets the connections that a restored guest opened in an earlier sandbox.
func (s *Sandbox) resetConnections(connections []*guestv1.Connection) {
	if err := s.host.Network.ResetConnections(s.lifetime, s.id, connections); s.lifetime.Err() == nil {
		s.warnOnError("reset the guest's stale connections", err)
	}
}

// detach makes the gateway close the sandbox's connections.
func (s *Sandbox) detach() {
	s.egressMu.Lock()
	defer s.egressMu.Unlock()
	if s.attachment != nil {
		s.attachment.Close()
	}
}

// disconnect closes the guest channel and the egress of a sandbox whose lifetime has ended.
func (s *Sandbox) disconnect() {
	if s.channel != nil {
		s.channel.Close()
	}
	s.egressMu.Lock()
	defer s.egressMu.Unlock()
	if s.attachment != nil {
		s.attachment.Close()
	}
	if s.listeners != nil {
		s.listeners.Close()
	}
	s.attachment, s.listeners = nil, nil
}
