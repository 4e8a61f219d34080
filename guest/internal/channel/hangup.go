package channel

import (
	"cmp"
	"errors"
	"io"
	"net"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/guest/internal/nonblocking"
)

// unixConn detects when a checkpoint has closed it. gVisor does not report that to epoll, but it
// restarts a blocked poll(2), which then sees the hang-up.
type unixConn struct {
	*net.UnixConn
	raw syscall.RawConn
}

func dialUnix(path string) (net.Conn, error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: path})
	if err != nil {
		return nil, err
	}
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	go func() {
		defer conn.Close()
		_ = raw.Control(func(fd uintptr) {
			for err := error(unix.EINTR); errors.Is(err, unix.EINTR); {
				_, err = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLRDHUP}}, -1)
			}
		})
	}()
	return unixConn{conn, raw}, nil
}

func (c unixConn) Read(p []byte) (n int, err error) {
	closed := c.raw.Read(func(fd uintptr) bool {
		n, err = nonblocking.Read(fd, p)
		return !errors.Is(err, unix.EAGAIN)
	})
	if n == 0 && len(p) > 0 {
		return 0, cmp.Or(closed, err, io.EOF)
	}
	return n, nil
}

func (c unixConn) Write(p []byte) (written int, err error) {
	closed := c.raw.Write(func(fd uintptr) bool {
		for err = nil; err == nil && written < len(p); {
			var n int
			n, err = nonblocking.Write(fd, p[written:])
			written += n
		}
		return !errors.Is(err, unix.EAGAIN)
	})
	return written, cmp.Or(closed, err)
}

// Close first ends the poll, which would otherwise keep the descriptor open.
func (c unixConn) Close() error {
	_ = c.CloseRead()
	return c.UnixConn.Close()
}
