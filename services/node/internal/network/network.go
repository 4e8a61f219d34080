// Package network implements sandbox.Network. It gives each sandbox a network slot, and
// passes the sockets that receive the slot's traffic to the gateway.
package network

import (
	"bufio"
	"context"
	"net"
	"net/netip"
	"path/filepath"
	"strings"
	"time"

	"github.com/coppice/coppice/internal/guestnet"
	"github.com/coppice/coppice/internal/sandboxnet"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
	"github.com/coppice/coppice/services/node/internal/sandbox"
)

const gatewayTimeout = 5 * time.Second

// Slots manages the network slots of a node.
type Slots struct {
	// RunDir has a directory for each sandbox, where its network namespaces are mounted.
	RunDir string
	// Device is the kind of network device that the isolation driver needs.
	Device  isolationv1.NetworkDevice
	Gateway gatewayv1.GatewayServiceClient
	// GatewaySocket is the address at which the gateway receives sandboxes' sockets.
	GatewaySocket string

	spares spares
}

func (s *Slots) dir(id string) string { return filepath.Join(s.RunDir, id) }

// Create implements sandbox.Network.
func (s *Slots) Create(id string) (*isolationv1.Network, error) {
	slot, err := s.spares.take(s.Device)
	if err != nil {
		return nil, err
	}
	return slot.Pin(s.dir(id))
}

// Remove implements sandbox.Network.
func (s *Slots) Remove(id string) error { return sandboxnet.RemoveSlot(s.dir(id)) }

// Listen implements sandbox.Network.
func (s *Slots) Listen(id string) (sandbox.Listeners, error) {
	sockets, err := sandboxnet.OpenSockets(sandboxnet.GatewayNamespace(s.dir(id)))
	if err != nil {
		return nil, err
	}
	return &listeners{Sockets: sockets, slots: s, id: id}, nil
}

// ResetConnections implements sandbox.Network. The list comes from the guest, so it is not trusted.
func (s *Slots) ResetConnections(ctx context.Context, id string, reported []*guestv1.Connection) error {
	var connections []sandboxnet.Connection
	for _, c := range reported[:min(len(reported), guestnet.MaxConnections)] {
		if remote, err := netip.ParseAddrPort(c.GetRemote()); err == nil && remote.Addr().Is4() {
			connections = append(connections, sandboxnet.Connection{GuestPort: uint16(c.GetLocalPort()), Remote: remote})
		}
	}
	if len(connections) == 0 {
		return nil
	}
	return sandboxnet.ResetStaleConnections(ctx, sandboxnet.GatewayNamespace(s.dir(id)), connections)
}

type listeners struct {
	*sandboxnet.Sockets
	slots *Slots
	id    string
}

func (l *listeners) Attach(rules *gatewayv1.Rules, leaseEnd time.Duration) (sandbox.Attachment, error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: strings.TrimPrefix(l.slots.GatewaySocket, "unix:")})
	if err != nil {
		return nil, err
	}
	_ = conn.SetDeadline(time.Now().Add(gatewayTimeout))
	if err = l.Send(conn, l.id, rules, leaseEnd); err == nil {
		// The gateway acknowledges the sockets with one byte.
		_, err = conn.Read(make([]byte, 1))
	}
	if err == nil {
		err = conn.SetDeadline(time.Time{})
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	return &attachment{Conn: conn, states: bufio.NewReaderSize(conn, 0), gateway: l.slots.Gateway, id: l.id}, nil
}

type attachment struct {
	net.Conn
	states  *bufio.Reader
	gateway gatewayv1.GatewayServiceClient
	id      string
}

func (a *attachment) Configure(ctx context.Context, rules *gatewayv1.Rules) error {
	ctx, cancel := context.WithTimeout(ctx, gatewayTimeout)
	defer cancel()
	_, err := a.gateway.Configure(ctx, &gatewayv1.ConfigureRequest{SandboxId: a.id, Rules: rules})
	return err
}

func (a *attachment) RenewLease(leaseEnd time.Duration) error {
	return sandboxnet.RenewLease(a.Conn, leaseEnd)
}

func (a *attachment) NextState() (requestInFlight bool, err error) {
	state, err := a.states.ReadByte()
	return state == sandboxnet.Busy, err
}
