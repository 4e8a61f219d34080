package upstream

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"
)

// ErrAddressBlocked means that the address guard refused a dial.
var ErrAddressBlocked = errors.New("its address is not a public one, and the operator has not listed it in gateway.allow_networks or gateway.resolve")

// ownAddressesTTL is how long the list of this host's addresses is cached.
const ownAddressesTTL = time.Second

var (
	notPublic = []netip.Prefix{
		netip.MustParsePrefix("0.0.0.0/8"),        // This host.
		netip.MustParsePrefix("10.0.0.0/8"),       // Private.
		netip.MustParsePrefix("100.64.0.0/10"),    // Carrier NAT, and Alibaba's metadata.
		netip.MustParsePrefix("127.0.0.0/8"),      // Loopback.
		netip.MustParsePrefix("168.63.129.16/32"), // Azure's host agent.
		netip.MustParsePrefix("169.254.0.0/16"),   // Link-local, and most clouds' metadata.
		netip.MustParsePrefix("172.16.0.0/12"),    // Private.
		netip.MustParsePrefix("192.0.0.0/24"),     // Protocol assignments, and Oracle's metadata.
		netip.MustParsePrefix("192.168.0.0/16"),   // Private.
		netip.MustParsePrefix("198.18.0.0/15"),    // Benchmarking, used as private.
		netip.MustParsePrefix("224.0.0.0/3"),      // Multicast, reserved and broadcast.
		netip.MustParsePrefix("2001::/32"),        // Teredo, which wraps an IPv4 address.
		netip.MustParsePrefix("2002::/16"),        // 6to4, likewise.
	}
	globalIPv6 = netip.MustParsePrefix("2000::/3")
	nat64      = netip.MustParsePrefix("64:ff9b::/96")
)

// permitted reports whether an address may be dialled, given the networks that the
// operator listed and this host's own addresses.
func permitted(address netip.Addr, listed []netip.Prefix, own []netip.Addr) bool {
	address = address.Unmap().WithZone("")
	if nat64.Contains(address) {
		address = netip.AddrFrom4([4]byte(address.AsSlice()[12:]))
	}
	contains := func(network netip.Prefix) bool { return network.Contains(address) }
	if slices.ContainsFunc(listed, contains) {
		return true
	}
	return (address.Is4() || contains(globalIPv6)) && !slices.ContainsFunc(notPublic, contains) && !slices.Contains(own, address)
}

// guard checks each address just before it is dialled, after DNS resolution, which defeats DNS
// rebinding.
type guard struct {
	listed []netip.Prefix

	mu     sync.Mutex
	own    []netip.Addr
	readAt time.Time
}

func (g *guard) check(hostPort string) error {
	target, err := netip.ParseAddrPort(hostPort)
	if err != nil {
		return err
	}
	own, err := g.ownAddresses()
	if err != nil {
		return err
	}
	if !permitted(target.Addr(), g.listed, own) {
		return ErrAddressBlocked
	}
	return nil
}

func (g *guard) ownAddresses() ([]netip.Addr, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if time.Since(g.readAt) < ownAddressesTTL {
		return g.own, nil
	}
	assigned, err := net.InterfaceAddrs()
	if err != nil {
		return nil, err
	}
	g.own, g.readAt = nil, time.Now()
	for _, one := range assigned {
		if network, ok := one.(*net.IPNet); ok {
			address, _ := netip.AddrFromSlice(network.IP)
			g.own = append(g.own, address.Unmap())
		}
	}
	return g.own, nil
}
