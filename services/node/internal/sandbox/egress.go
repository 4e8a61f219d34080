package sandbox

import (
	"bufio"
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"strings"
	"time"

	"github.com/coppice/coppice/internal/guestnet"
	"github.com/coppice/coppice/internal/netslot"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/wire"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	gatewayTimeout = 5 * time.Second
	reattachDelay  = 200 * time.Millisecond
)

// Configure changes the sandbox's rules and schedule, unless it has newer rules.
func (s *Sandbox) Configure(rules *gatewayv1.Rules, schedule *coppicev1.SnapshotSchedule) error {
	s.attaching.Lock()
	defer s.attaching.Unlock()
	s.mu.Lock()
	if rules.GetRevision() > s.record.GetRules().GetRevision() {
		s.setRules(rules, schedule)
	}
	rules, err := s.record.GetRules(), s.save()
	s.mu.Unlock()

	if s.attachment != nil {
		ctx, cancel := context.WithTimeout(s.life, gatewayTimeout)
		defer cancel()
		if _, err := s.host.Gateway.Configure(ctx, &gatewayv1.ConfigureRequest{SandboxId: s.id, Rules: rules}); err != nil {
			// The old rules must not go on. The next attachment brings the new.
			s.attachment.Close()
		}
	}
	return s.explain(err)
}

func (s *Sandbox) setRules(rules *gatewayv1.Rules, schedule *coppicev1.SnapshotSchedule) {
	s.record.Rules, s.record.Sandbox.RulesRevision, s.record.Sandbox.Schedule = rules, rules.GetRevision(), schedule
}

func (s *Sandbox) openWire() (err error) {
	s.sockets, err = wire.Open(netslot.GatewayNamespace(s.host.runDir(s.id)))
	return err
}

// keepAttached hands the sandbox's sockets to the gateway, and again whenever that
// restarts, for as long as the sandbox lives.
func (s *Sandbox) keepAttached() {
	for warned := false; s.life.Err() == nil; _ = rpc.Sleep(s.life, reattachDelay) {
		if s.fenced.Load() {
			continue
		}
		conn, err := s.attach()
		if err != nil {
			if !warned && s.life.Err() == nil {
				slog.Warn("a sandbox has no egress until the gateway takes it", "sandbox", s.id, "error", err)
			}
			warned = true
			continue
		}
		warned = false
		attached, detached := context.WithCancel(s.life)
		if s.host.Leased {
			go s.forwardRenewals(attached, conn)
		}
		s.followRequests(conn)
		detached()
		conn.Close()
	}
}

// followRequests hears when the guest has requests in flight, until the attachment ends.
func (s *Sandbox) followRequests(attachment net.Conn) {
	defer s.note(func(a *activity) { a.setRequesting(false) })
	for states := bufio.NewReaderSize(attachment, 0); ; {
		state, err := states.ReadByte()
		if err != nil {
			return
		}
		s.note(func(a *activity) { a.setRequesting(state == wire.Busy) })
	}
}

// resetConnections ends the connections that the guest's memory has from another sandbox.
func (s *Sandbox) resetConnections(listed []*guestv1.Connection) {
	var connections []wire.Connection
	for _, one := range listed[:min(len(listed), guestnet.MaxConnections)] {
		if remote, err := netip.ParseAddrPort(one.GetRemote()); err == nil && remote.Addr().Is4() {
			connections = append(connections, wire.Connection{GuestPort: uint16(one.GetLocalPort()), Remote: remote})
		}
	}
	if len(connections) == 0 {
		return
	}
	if err := wire.ResetOrphans(s.life, netslot.GatewayNamespace(s.host.runDir(s.id)), connections); s.life.Err() == nil {
		s.tolerate("reset its broken connections", err)
	}
}

func (s *Sandbox) attach() (net.Conn, error) {
	s.attaching.Lock()
	defer s.attaching.Unlock()
	s.attachment = nil
	if err := s.life.Err(); err != nil {
		return nil, err
	}
	if s.fenced.Load() {
		return nil, errors.New("the sandbox is frozen")
	}
	if s.sockets == nil {
		if err := s.openWire(); err != nil {
			return nil, err
		}
	}
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: strings.TrimPrefix(s.host.WireAddress, "unix:")})
	if err != nil {
		return nil, err
	}
	_ = conn.SetDeadline(time.Now().Add(gatewayTimeout))
	if err = s.sockets.Send(conn, s.id, s.record.GetRules(), s.leaseForGateway()); err == nil {
		_, err = conn.Read(make([]byte, 1))
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	s.attachment = conn
	return conn, conn.SetDeadline(time.Time{})
}

// detach has the gateway close the sandbox's connections.
func (s *Sandbox) detach() {
	s.attaching.Lock()
	defer s.attaching.Unlock()
	if s.attachment != nil {
		s.attachment.Close()
	}
}

// disconnect ends the sandbox's channel and egress, once its life has ended.
func (s *Sandbox) disconnect() {
	if s.channel != nil {
		s.channel.Close()
	}
	s.attaching.Lock()
	defer s.attaching.Unlock()
	if s.attachment != nil {
		s.attachment.Close()
	}
	if s.sockets != nil {
		s.sockets.Close()
	}
	s.attachment, s.sockets = nil, nil
}
