// Package sandboxnet sets up a sandbox's network on the host, and passes its traffic to the
// gateway.
//
// Each sandbox has a network slot: a link that ends in a namespace of its own, the gateway
// namespace. That namespace has no route out and treats every IPv4 address as local, so a guest's
// connection either reaches a listener there or is refused at once. A slot's namespaces are
// bind-mounted in its directory, so they outlive the process that created them.
//
// The node opens sockets in the gateway namespace and passes them to the gateway over a Unix
// connection. The socket therefore identifies the sandbox, and the gateway needs no privileges. The
// sandbox is attached for as long as that connection stays open.
package sandboxnet

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/internal/guestnet"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

const (
	guestDevice   = "eth0"
	gatewayDevice = "wire0"
)

var allAddresses = netip.MustParsePrefix("0.0.0.0/0")

// GatewayNamespace returns the path of the gateway namespace of the slot in dir.
func GatewayNamespace(dir string) string { return filepath.Join(dir, "gateway.netns") }

func guestNamespace(dir string) string { return filepath.Join(dir, "guest.netns") }

// Slot is a network slot that has no directory yet.
type Slot struct {
	// guest is not open for a tap device, which is in the gateway namespace.
	guest, gateway netns.NsHandle
}

// NewSlot creates a slot, which lasts until it is pinned or closed.
func NewSlot(device isolationv1.NetworkDevice) (_ *Slot, err error) {
	s := &Slot{guest: netns.None(), gateway: netns.None()}
	switch device {
	case isolationv1.NetworkDevice_NETWORK_DEVICE_VETH:
		err = s.createVeth()
	case isolationv1.NetworkDevice_NETWORK_DEVICE_TAP:
		err = s.createGateway(addTap)
	default:
		err = fmt.Errorf("the driver asks for %v, but only veth and tap devices exist", device)
	}
	if err != nil {
		s.Close()
		return nil, fmt.Errorf("create a network slot: %w", err)
	}
	return s, nil
}

// Close frees a slot that is not pinned.
func (s *Slot) Close() {
	for _, namespace := range []*netns.NsHandle{&s.guest, &s.gateway} {
		if namespace.IsOpen() {
			_ = namespace.Close()
		}
	}
}

// Pin moves the slot to dir, which it creates if necessary. It replaces any slot that is there, and
// leaves none if it fails.
func (s *Slot) Pin(dir string) (*isolationv1.Network, error) {
	defer s.Close()
	if err := errors.Join(os.MkdirAll(dir, 0o700), RemoveSlot(dir)); err != nil {
		return nil, err
	}
	network := &isolationv1.Network{
		NamespacePath:  GatewayNamespace(dir),
		Device:         gatewayDevice,
		GuestAddress:   guestnet.Guest.String(),
		GuestMac:       guestnet.GuestMAC,
		GatewayAddress: guestnet.Gateway.Addr().String(),
	}
	err := pin(s.gateway, GatewayNamespace(dir))
	if s.guest.IsOpen() {
		network.NamespacePath, network.Device = guestNamespace(dir), guestDevice
		err = errors.Join(err, pin(s.guest, guestNamespace(dir)))
	}
	if err != nil {
		return nil, errors.Join(err, RemoveSlot(dir))
	}
	return network, nil
}

// CreateSlot creates a slot, and pins it in dir.
func CreateSlot(dir string, device isolationv1.NetworkDevice) (*isolationv1.Network, error) {
	slot, err := NewSlot(device)
	if err != nil {
		return nil, errors.Join(err, RemoveSlot(dir))
	}
	return slot.Pin(dir)
}

// RemoveSlot removes the slot in dir, even if it is incomplete or missing. It keeps dir.
func RemoveSlot(dir string) error {
	return errors.Join(unpin(guestNamespace(dir)), unpin(GatewayNamespace(dir)))
}

func (s *Slot) createVeth() error {
	return inNewNamespace(&s.guest, func() error {
		// Create the peer directly in its namespace, because moving a device is slow.
		err := s.createGateway(func() error {
			pair := netlink.NewVeth(netlink.NewLinkAttrs())
			pair.Name, pair.PeerName, pair.PeerNamespace = gatewayDevice, guestDevice, netlink.NsFd(s.guest)
			return netlink.LinkAdd(pair)
		})
		if err != nil {
			return err
		}
		if err := bringUp(guestDevice, guestnet.GuestMAC, guestnet.Guest); err != nil {
			return err
		}
		// gVisor gives the guest the addresses that it finds here, and programs expect ::1.
		return errors.Join(setIPv6("lo", true), netlink.RouteAdd(&netlink.Route{Gw: guestnet.Gateway.Addr().AsSlice()}))
	})
}

func addTap() error {
	tap := &netlink.Tuntap{LinkAttrs: netlink.NewLinkAttrs(), Mode: netlink.TUNTAP_MODE_TAP, Flags: netlink.TUNTAP_NO_PI | netlink.TUNTAP_VNET_HDR}
	tap.Name = gatewayDevice
	return netlink.LinkAdd(tap)
}

func (s *Slot) createGateway(addDevice func() error) error {
	return inNewNamespace(&s.gateway, func() error {
		if err := addDevice(); err != nil {
			return fmt.Errorf("add the network device: %w", err)
		}
		if err := bringUp(gatewayDevice, guestnet.GatewayMAC, guestnet.Gateway); err != nil {
			return err
		}
		// In the main table, the link's own, more specific route still wins for the guest's
		// address.
		return netlink.RouteAdd(&netlink.Route{
			Type: unix.RTN_LOCAL, Table: unix.RT_TABLE_MAIN, Scope: netlink.SCOPE_HOST,
			Dst: ipNet(allAddresses), LinkIndex: loopbackIndex,
		})
	})
}

// loopbackIndex is the same in every namespace.
const loopbackIndex = 1

// bringUp configures loopback and one end of the link, in this thread's namespace.
func bringUp(device, mac string, address netip.Prefix) error {
	hardware, err := net.ParseMAC(mac)
	if err != nil {
		return err
	}
	link, err := netlink.LinkByName(device)
	if err != nil {
		return err
	}
	return errors.Join(
		netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: loopbackIndex}}),
		netlink.LinkSetHardwareAddr(link, hardware),
		netlink.AddrAdd(link, &netlink.Addr{IPNet: ipNet(address)}),
		netlink.LinkSetUp(link),
	)
}

func ipNet(prefix netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: prefix.Addr().AsSlice(), Mask: net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen())}
}
