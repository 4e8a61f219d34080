package fake

import (
	"context"
	"io"
	"net"
	"time"

	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
	"github.com/coppice/coppice/services/node/internal/sandbox"
)

const networkKind, listenersKind = "network slot", "listeners"

// Egress is what the gateway knows about a guest. It is zero while the guest is detached.
type Egress struct {
	Attached      bool
	RulesRevision uint64
	LeaseEnd      time.Duration
}

// Egress returns what the gateway knows about the guest.
func (g *Guest) Egress() Egress {
	return locked(g.m, func() Egress {
		if g.attachment == nil {
			return Egress{}
		}
		return g.attachment.Egress
	})
}

// RestartGateway ends every attachment.
func (m *Machine) RestartGateway() {
	m.update(func() {
		for _, g := range m.guests {
			g.attachment = nil
		}
	})
}

// network implements sandbox.Network.
type network struct{ *service }

func (n network) Create(id string) (*isolationv1.Network, error) {
	n.setHeld(networkKind, id, true)
	return &isolationv1.Network{}, n.enter(context.Background(), CreateNetwork)
}

func (n network) Remove(id string) error {
	n.setHeld(networkKind, id, false)
	return nil
}

func (network) ResetConnections(context.Context, string, []*guestv1.Connection) error { return nil }

func (n network) Listen(id string) (sandbox.Listeners, error) {
	if err := n.enter(context.Background(), Listen); err != nil {
		return nil, err
	}
	n.setHeld(listenersKind, id, true)
	return listeners{n.service, id}, nil
}

type listeners struct {
	*service
	id string
}

func (l listeners) Close() { l.setHeld(listenersKind, l.id, false) }

func (l listeners) Attach(rules *gatewayv1.Rules, leaseEnd time.Duration) (sandbox.Attachment, error) {
	l.blockIfKilled()
	a := &attachment{service: l.service, Egress: Egress{true, rules.GetRevision(), leaseEnd}}
	l.update(func() {
		a.guest = l.guestLocked(l.id)
		a.guest.attachment = a
	})
	return a, nil
}

type attachment struct {
	*service
	Egress
	guest *Guest
}

// ifAttached runs change unless the attachment has ended.
func (a *attachment) ifAttached(change func()) error {
	err := net.ErrClosed
	a.update(func() {
		if a.guest.attachment == a {
			change()
			err = nil
		}
	})
	return err
}

func (a *attachment) Configure(ctx context.Context, rules *gatewayv1.Rules) error {
	if err := a.enter(ctx, ConfigureGateway); err != nil {
		return err
	}
	return a.ifAttached(func() { a.RulesRevision = rules.GetRevision() })
}

func (a *attachment) RenewLease(leaseEnd time.Duration) error {
	return a.ifAttached(func() { a.LeaseEnd = leaseEnd })
}

func (a *attachment) NextState() (bool, error) {
	_ = a.await(context.Background(), func() bool { return a.guest.attachment != a })
	return false, io.EOF
}

func (a *attachment) Close() error { return a.ifAttached(func() { a.guest.attachment = nil }) }
