// Package netslot makes a sandbox's wire: a dead end in a network namespace of
// its own, the gateway's. That namespace has no route out and takes every IPv4
// address as local, so a guest's connection reaches a listener there or is
// refused at once.
//
// A slot's namespaces are pinned by bind mounts in its directory, so they outlive
// the process that made them.
package netslot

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

var everywhere = netip.MustParsePrefix("0.0.0.0/0")

// GatewayNamespace is the path of the namespace in which a slot's wire ends.
func GatewayNamespace(dir string) string { return filepath.Join(dir, "gateway.netns") }

func guestNamespace(dir string) string { return filepath.Join(dir, "guest.netns") }

// Create makes a slot in dir, and dir if it is missing. It replaces any slot that
// is there, and leaves none if it fails.
func Create(dir string, device isolationv1.NetworkDevice) (*isolationv1.Network, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	if err := Remove(dir); err != nil {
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
		return nil, errors.Join(fmt.Errorf("make a network slot: %w", err), Remove(dir))
	}
	return network, nil
}

// Remove frees the slot in dir, even a half-made or missing one. It leaves dir.
func Remove(dir string) error {
	return errors.Join(unpin(guestNamespace(dir)), unpin(GatewayNamespace(dir)))
}

func createVeth(dir string) error {
	return inNewNamespace(guestNamespace(dir), func() error {
		guest, err := netns.Get()
		if err != nil {
			return err
		}
		defer guest.Close()
		// The peer is born in its namespace, as moving a device there is slow.
		err = createGateway(dir, func() error {
			pair := netlink.NewVeth(netlink.NewLinkAttrs())
			pair.Name, pair.PeerName, pair.PeerNamespace = gatewayDevice, guestDevice, netlink.NsFd(guest)
			return netlink.LinkAdd(pair)
		})
		if err != nil {
			return err
		}
		if err := raise(guestDevice, guestnet.GuestMAC, guestnet.Guest); err != nil {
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
		if err := raise(gatewayDevice, guestnet.GatewayMAC, guestnet.Gateway); err != nil {
			return err
		}
		// In the main table the wire's own, narrower route still wins for the guest.
		return netlink.RouteAdd(&netlink.Route{
			Type: unix.RTN_LOCAL, Table: unix.RT_TABLE_MAIN, Scope: netlink.SCOPE_HOST,
			Dst: ipNet(everywhere), LinkIndex: loopbackIndex,
		})
	})
}

// loopbackIndex is the same in every namespace.
const loopbackIndex = 1

// raise brings up loopback and one end of the wire, in this thread's namespace.
func raise(device, mac string, address netip.Prefix) error {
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
