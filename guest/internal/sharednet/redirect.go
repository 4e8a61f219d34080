package sharednet

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

var (
	localhost = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	// dockerNameServer is where Docker's containers have theirs, so configuration files name it.
	dockerNameServer = netip.MustParseAddrPort("127.0.0.11:53")
)

// errProceed says that the container's own system call is to run, unchanged.
var errProceed = errors.New("not redirected")

// bind binds a container's socket in its place.
func (i Interface) bind(s socket, asked netip.AddrPort) error {
	address, onlyIPv6 := asked.Addr(), asked.Addr() == netip.IPv6Loopback() || s.isOnlyIPv6()
	switch {
	case !address.IsUnspecified() && !address.IsLoopback(), asked.Port() == 0 && !s.isStream():
		return errProceed
	case asked.Port() == 0, address.IsLoopback() && !s.isStream():
		// A port that the kernel picks is free anyway, and datagrams need no connect to reach localhost.
	case address.IsLoopback() && address.Is4():
		address = i.privateAddress(loopbackBlock)
	case onlyIPv6 && s.isStream():
		// A container's only IPv6 address is ::1.
		address = i.privateAddress(loopback6Block)
		s.allowIPv4()
	case onlyIPv6:
		// Many servers insist on listening. Ports are counted by device.
		_ = unix.BindToDevice(s.fd, i.Name)
		return errProceed
	default:
		address = i.Address
	}
	if err := s.bind(netip.AddrPortFrom(address, asked.Port())); err != nil {
		return err
	}
	record := i.portRecord(s, s.localPort(), onlyIPv6)
	_ = os.Remove(record)
	if s.domain == unix.AF_INET6 && !onlyIPv6 {
		_ = os.Remove(i.portRecord(s, s.localPort(), true))
	}
	_ = os.Symlink(address.String(), record) // Without it, only connections to localhost fail.
	return nil
}

// connect connects a container's socket in its place.
func (i Interface) connect(s socket, asked netip.AddrPort) error {
	address := asked.Addr()
	switch {
	case asked == dockerNameServer || asked == i.NameServer():
		return s.connect(i.NameServer())
	case address.IsLoopback() || address.IsUnspecified():
		target, err := os.Readlink(i.portRecord(s, asked.Port(), address.Is6()))
		if err != nil {
			target, _ = os.Readlink(i.portRecord(s, asked.Port(), !address.Is6()))
		}
		server, err := netip.ParseAddr(target)
		if err != nil {
			server = i.privateAddress(loopbackBlock)
		}
		if server.IsUnspecified() || server == localhost || server == netip.IPv6Loopback() {
			return errProceed // The server is where it asked to be.
		}
		if address.Is6() {
			s.allowIPv4()
		}
		// Servers such as PostgreSQL and Redis trust a client by this address.
		return s.connectFrom(localhost, netip.AddrPortFrom(server, asked.Port()))
	}
	server, isContainer := FindContainer(address)
	switch {
	case isContainer:
		return s.connectFrom(i.Address, netip.AddrPortFrom(server, asked.Port()))
	case i.IsInternal():
		return unix.ENETUNREACH
	}
	return errProceed
}

func (i Interface) portRecord(s socket, port uint16, onlyIPv6 bool) string {
	return filepath.Join(i.PortsDir, fmt.Sprintf("%d-%d-%t", s.kind, port, onlyIPv6))
}
