package channel

import (
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// vsockConn is a net.Conn for AF_VSOCK, which package net does not support.
type vsockConn struct {
	*os.File
	address net.Addr
}

func (c vsockConn) LocalAddr() net.Addr  { return c.address }
func (c vsockConn) RemoteAddr() net.Addr { return c.address }

func dialVsock(port uint32, address net.Addr) (net.Conn, error) {
	fd, err := unix.Socket(unix.AF_VSOCK, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	err = unix.Connect(fd, &unix.SockaddrVM{CID: unix.VMADDR_CID_HOST, Port: port})
	if err == nil {
		err = unix.SetNonblock(fd, true)
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	return vsockConn{os.NewFile(uintptr(fd), address.String()), address}, nil
}
