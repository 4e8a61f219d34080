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

// CreateSlot creates a slot in dir, and dir itself if necessary. It replaces any slot that is
// there, and leaves none if it fails.
func CreateSlot(dir string, device isolationv1.NetworkDevice) (*isolationv1.Network, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	if err := RemoveSlot(dir); err != nil {
		return nil, err
	}
	network := &isolationv1.Network{
		GuestAddress:   guestnet.Guest.String(),
		GuestMac:       guestnet.GuestMAC,
		GatewayAddress: guestnet.Gateway.Addr().String(),
	}
	var err error
	switch device {
	case isolationv1.NetworkDevice_NETWORK_DEVICE_VETH:
		network.NamespacePath, network.Device = guestNamespace(dir), guestDevice
		err = createVeth(dir)
	case isolationv1.NetworkDevice_NETWORK_DEVICE_TAP:
		network.NamespacePath, network.Device = GatewayNamespace(dir), gatewayDevice
		err = createGateway(dir, addTap)
	default:
		err = fmt.Errorf("the driver asks for %v, but only veth and tap devices exist", device)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("create a network slot: %w", err), RemoveSlot(dir))
	}
	return network, nil
}

// RemoveSlot removes the slot in dir, even if it is incomplete or missing. It keeps dir.
func RemoveSlot(dir string) error {
	return errors.Join(unpin(guestNamespace(dir)), unpin(GatewayNamespace(dir)))
}

func createVeth(dir string) error {
	return inNewNamespace(guestNamespace(dir), func() error {
		guest, err := netns.Get()
		if err != nil {
			return err
		}
		defer guest.Close()
		// CreateSlot the peer directly in its namespace, because moving a device is slow.
		err = createGateway(dir, func() error {
			pair := netlink.NewVeth(netlink.NewLinkAttrs())
			pair.Name, pair.PeerName, pair.PeerNamespace = gatewayDevice, guestDevice, netlink.NsFd(guest)
			return netlink.LinkAdd(pair)
		})
		if err != nil {
			return err
		}
		if err := bringUp(guestDevice, guestnet.GuestMAC, guestnet.Guest); err != nil {
			return err
		}
		return netlink.RouteAdd(&netlink.Route{Gw: guestnet.Gateway.Addr().AsSlice()})
	})
}

func addTap() error {
	tap := &netlink.Tuntap{LinkAttrs: netlink.NewLinkAttrs(), Mode: netlink.TUNTAP_MODE_TAP, Flags: netlink.TUNTAP_NO_PI | netlink.TUNTAP_VNET_HDR}
	tap.Name = gatewayDevice
	return netlink.LinkAdd(tap)
}

func createGateway(dir string, addDevice func() error) error {
	return inNewNamespace(GatewayNamespace(dir), func() error {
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
