package sharednet

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"
)

// connectMilliseconds is ample for a local server whose backlog has room.
const connectMilliseconds = 250

// socket is a copy of a descriptor of a container's TCP or UDP socket.
type socket struct{ fd, domain, kind int }

// borrowSocket copies a thread's descriptor, which the caller must close.
func borrowSocket(tid, fd int) (s socket, ok bool) {
	pid, _ := strconv.Atoi(statusField(tid, "Tgid"))
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return s, false
	}
	defer unix.Close(process)
	if s.fd, err = unix.PidfdGetfd(process, fd, 0); err != nil {
		return s, false
	}
	s.domain, s.kind = s.option(unix.SOL_SOCKET, unix.SO_DOMAIN), s.option(unix.SOL_SOCKET, unix.SO_TYPE)
	if s.domain != unix.AF_INET && s.domain != unix.AF_INET6 || s.kind != unix.SOCK_STREAM && s.kind != unix.SOCK_DGRAM {
		_ = unix.Close(s.fd)
		return s, false
	}
	return s, true
}

// readAddress reads an IP socket address from a thread's memory.
func readAddress(tid int, pointer, length uint64) (_ netip.AddrPort, ok bool) {
	var raw [unix.SizeofSockaddrInet6]byte
	length = min(length, uint64(len(raw)))
	local := unix.Iovec{Base: unsafe.SliceData(raw[:]), Len: length}
	n, _ := unix.ProcessVMReadv(tid, []unix.Iovec{local}, []unix.RemoteIovec{{Base: uintptr(pointer), Len: int(length)}}, 0)
	port := binary.BigEndian.Uint16(raw[2:])
	switch family := binary.NativeEndian.Uint16(raw[:]); {
	case family == unix.AF_INET && n >= unix.SizeofSockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(raw[4:])), port), true
	case family == unix.AF_INET6 && n >= 24: // The scope is optional.
		return netip.AddrPortFrom(netip.AddrFrom16([16]byte(raw[8:])).Unmap(), port), true
	}
	return netip.AddrPort{}, false
}

func (s socket) option(level, name int) int {
	value, _ := unix.GetsockoptInt(s.fd, level, name)
	return value
}

func (s socket) isStream() bool { return s.kind == unix.SOCK_STREAM }

func (s socket) isOnlyIPv6() bool {
	return s.domain == unix.AF_INET6 && s.option(unix.IPPROTO_IPV6, unix.IPV6_V6ONLY) != 0
}

// allowIPv4 lets an IPv6 socket use mapped addresses. If it fails, so does the next call.
func (s socket) allowIPv4() { _ = unix.SetsockoptInt(s.fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0) }

func (s socket) sockaddr(address netip.AddrPort) unix.Sockaddr {
	if s.domain == unix.AF_INET && address.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: address.Addr().As4(), Port: int(address.Port())}
	}
	return &unix.SockaddrInet6{Addr: address.Addr().As16(), Port: int(address.Port())}
}

func (s socket) localPort() uint16 {
	switch address, _ := unix.Getsockname(s.fd); address := address.(type) {
	case *unix.SockaddrInet4:
		return uint16(address.Port)
	case *unix.SockaddrInet6:
		return uint16(address.Port)
	}
	return 0
}

func (s socket) bind(address netip.AddrPort) error { return unix.Bind(s.fd, s.sockaddr(address)) }

// connectFrom sets the source, which for a local server would otherwise be the server's own address.
func (s socket) connectFrom(source netip.Addr, server netip.AddrPort) error {
	if s.isStream() && s.localPort() == 0 {
		_ = s.bind(netip.AddrPortFrom(source, 0)) // The connection works without it.
	}
	return s.connect(server)
}

// connect hardly waits, since that stalls the whole container. If the socket is a blocking one and
// the server is slow, the container's own call waits for this attempt.
func (s socket) connect(server netip.AddrPort) error {
	flags, err := unix.FcntlInt(uintptr(s.fd), unix.F_GETFL, 0)
	if err != nil {
		return err
	}
	if flags&unix.O_NONBLOCK != 0 {
		return unix.Connect(s.fd, s.sockaddr(server))
	}
	if err := unix.SetNonblock(s.fd, true); err != nil {
		return err
	}
	defer func() { _ = unix.SetNonblock(s.fd, false) }()
	if err = unix.Connect(s.fd, s.sockaddr(server)); !errors.Is(err, unix.EINPROGRESS) && !errors.Is(err, unix.EALREADY) {
		return err
	}
	// That call would fail if it names ::1, since the socket now has an IPv4 address.
	if ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(s.fd), Events: unix.POLLOUT}}, connectMilliseconds); ready <= 0 {
		return errProceed
	}
	if errno := s.option(unix.SOL_SOCKET, unix.SO_ERROR); errno != 0 {
		return unix.Errno(errno)
	}
	return nil
}
