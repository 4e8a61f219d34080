package channel

import (
	"errors"
	"net"

	"golang.org/x/sys/unix"
)

// unixConn detects when a checkpoint has closed it. gVisor does not report that to epoll, but it
// restarts a blocked poll(2), which then sees the hang-up.
type unixConn struct{ *net.UnixConn }

func dialUnix(path string) (net.Conn, error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: path})
	if err != nil {
		return nil, err
	}
	go func() {
		defer conn.Close()
		raw, err := conn.SyscallConn()
		if err != nil {
			return
		}
		_ = raw.Control(func(fd uintptr) {
			for err = unix.EINTR; errors.Is(err, unix.EINTR); {
				_, err = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLRDHUP}}, -1)
			}
		})
	}()
	return unixConn{conn}, nil
}

// Close first ends the poll, which would otherwise keep the descriptor open.
func (c unixConn) Close() error {
	_ = c.CloseRead()
	return c.UnixConn.Close()
}
