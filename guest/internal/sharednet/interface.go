// Package sharednet gives each container its own addresses and ports inside the sandbox's only
// network namespace. gVisor cannot save a socket of any other namespace.
//
// A container's addresses are on a TUN device, the one kind of interface that a checkpoint keeps. No
// packet passes through it, since the addresses are local. A tracer redirects the container's calls of
// bind and connect, so that "any address" and localhost mean the container's own.
package sharednet

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Interface is a container's place in the network.
type Interface struct {
	Name  string
	Index int
	// Address is the lowest of the container's addresses, on which its servers listen.
	Address netip.Addr
	// IsInternal reports whether the container may reach only other containers.
	IsInternal func() bool `json:"-"`
	// PortsDir has a symbolic link from each port that the container has bound to its real address.
	PortsDir string
}

// NewInterface creates an interface, which lasts until every copy of the returned file is closed.
func NewInterface(addresses []netip.Addr, portsDir string) (_ Interface, _ *os.File, err error) {
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return Interface{}, nil, fmt.Errorf("open /dev/net/tun: %w", err)
	}
	device := os.NewFile(uintptr(fd), "tun")
	defer func() {
		if err != nil {
			_ = device.Close()
		}
	}()
	request, _ := unix.NewIfreq(fmt.Sprint("ctr", os.Getpid())) // fails only for a long name
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
	if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err != nil {
		return Interface{}, nil, fmt.Errorf("create a TUN device: %w", err)
	}
	link, err := netlink.LinkByName(request.Name())
	if err != nil {
		return Interface{}, nil, err
	}
	err = errors.Join(netlink.LinkSetUp(link), os.Mkdir(portsDir, 0o700))
	i := Interface{Name: request.Name(), Index: link.Attrs().Index, PortsDir: portsDir}
	// Docker reuses an address after a disconnect, though the other container's servers still listen on it.
	var free, taken []netip.Addr
	for _, address := range addresses {
		RemoveAlias(address)
		if _, inUse := FindContainer(address); inUse {
			taken = append(taken, address)
			continue
		}
		free = append(free, address)
		err = errors.Join(err, netlink.AddrAdd(link, &netlink.Addr{IPNet: netlink.NewIPNet(net.IP(address.AsSlice()))}))
	}
	if i.Address = i.privateAddress(spareBlock); len(free) > 0 {
		i.Address = slices.MinFunc(free, netip.Addr.Compare)
	}
	for _, address := range taken {
		err = errors.Join(err, i.AddAlias(address))
	}
	return i, device, err
}

// A container has an address in each of these parts of 127.0.0.0/8. The first two stand for its
// 127.0.0.1 and its ::1. The last is for its servers if it has no address of its own.
const loopbackBlock, loopback6Block, nameServerBlock, spareBlock = 1, 2, 3, 4

// NameServer is the address for the container's name server.
func (i Interface) NameServer() netip.AddrPort {
	return netip.AddrPortFrom(i.privateAddress(nameServerBlock), 53)
}

func (i Interface) privateAddress(block byte) netip.Addr {
	return netip.AddrFrom4([4]byte{127, block, byte(i.Index >> 8), byte(i.Index)})
}

// localAddresses returns the sandbox's own IPv4 addresses, and each container's by its interface.
// Only containers have addresses with no subnet.
func localAddresses() (own []netip.Addr, containers map[int][]netip.Addr) {
	containers = map[int][]netip.Addr{}
	all, _ := netlink.AddrList(nil, netlink.FAMILY_V4)
	for _, entry := range all {
		address, _ := netip.AddrFromSlice(entry.IP.To4())
		if ones, bits := entry.Mask.Size(); ones == bits {
			containers[entry.LinkIndex] = append(containers[entry.LinkIndex], address)
		} else {
			own = append(own, address)
		}
	}
	return own, containers
}

// FindContainer returns the address on which a container's servers listen, given any of its addresses.
// It returns any other address unchanged.
func FindContainer(address netip.Addr) (server netip.Addr, found bool) {
	if server, isAlias := ResolveAlias(address); isAlias {
		return server, true
	}
	_, containers := localAddresses()
	for _, addresses := range containers {
		if slices.Contains(addresses, address) {
			return slices.MinFunc(addresses, netip.Addr.Compare), true
		}
	}
	return address, false
}
