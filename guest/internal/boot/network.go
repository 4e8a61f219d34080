package boot

import (
	"errors"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
)

func raiseNetwork(address netip.Prefix, gateway netip.Addr) error {
	loopback, err := netlink.LinkByName("lo")
	if err != nil {
		return err
	}
	wire, err := netlink.LinkByName("eth0")
	if err != nil {
		return err
	}
	subnet := &net.IPNet{IP: address.Addr().AsSlice(), Mask: net.CIDRMask(address.Bits(), address.Addr().BitLen())}
	return errors.Join(
		netlink.LinkSetUp(loopback),
		netlink.AddrAdd(wire, &netlink.Addr{IPNet: subnet}),
		netlink.LinkSetUp(wire),
		netlink.RouteAdd(&netlink.Route{Gw: gateway.AsSlice()}),
	)
}
