package boot

import (
	"errors"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
)

func configureNetwork(address netip.Prefix, gateway netip.Addr) error {
	loopback, err := netlink.LinkByName("lo")
	if err != nil {
		return err
	}
	device, err := netlink.LinkByName("eth0")
	if err != nil {
		return err
	}
	subnet := &net.IPNet{IP: address.Addr().AsSlice(), Mask: net.CIDRMask(address.Bits(), address.Addr().BitLen())}
	return errors.Join(
		netlink.LinkSetUp(loopback),
		netlink.AddrAdd(device, &netlink.Addr{IPNet: subnet}),
		netlink.LinkSetUp(device),
		netlink.RouteAdd(&netlink.Route{Gw: gateway.AsSlice()}),
	)
}
