package sandbox

import (
	"context"
	"net"
	"time"

	"github.com/coppice/coppice/internal/uptime"
	"github.com/coppice/coppice/internal/wire"
)

// Renew lets the sandbox of a fleet's node run until an uptime. The gateway is told, and
// cuts the sandbox off then even if this service hangs.
func (s *Sandbox) Renew(leaseEnd time.Duration) {
	s.leaseEnd.Store(int64(leaseEnd))
	select {
	case s.renewed <- struct{}{}:
	default:
	}
}

// LeaseExpired reports whether the time that Renew gave has passed.
func (s *Sandbox) LeaseExpired() bool { return uptime.Now() >= time.Duration(s.leaseEnd.Load()) }

// leaseForGateway is zero, for no limit, only on one machine.
func (s *Sandbox) leaseForGateway() time.Duration {
	if !s.host.Leased {
		return 0
	}
	return max(time.Duration(s.leaseEnd.Load()), 1)
}

// forwardRenewals passes each renewal on to the gateway, until ctx or the attachment ends.
func (s *Sandbox) forwardRenewals(ctx context.Context, attachment net.Conn) {
	for wire.Renew(attachment, s.leaseForGateway()) == nil {
		select {
		case <-s.renewed:
		case <-ctx.Done():
			return
		}
	}
}
