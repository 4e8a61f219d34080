package channel

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"sync/atomic"
	"syscall"

	"google.golang.org/grpc"
	"google.golang.org/grpc/mem"
)

// guestConn is an accepted connection that is given to a gRPC client as if it had dialled it.
type guestConn struct {
	net.Conn
	client  *grpc.ClientConn
	dialled atomic.Bool
	onClose func(*guestConn)
	// reads and writes count the calls that transferred bytes.
	reads, writes atomic.Uint64
	// reset is true if the guest's end was closed with unread bytes.
	reset atomic.Bool
}

func (g *guestConn) Read(p []byte) (int, error) {
	n, err := g.Conn.Read(p)
	g.countRead(n, err)
	return n, err
}

// ReadOnReady is what gRPC prefers to Read. It borrows a buffer only once there is data, so an idle
// guest's connection holds none.
func (g *guestConn) ReadOnReady(size int, pool mem.BufferPool) (buffer *[]byte, n int, err error) {
	raw, err := g.Conn.(syscall.Conn).SyscallConn()
	if err != nil {
		return nil, 0, err
	}
	closed := raw.Read(func(fd uintptr) bool {
		buffer = pool.Get(size)
		if n, err = syscall.Read(int(fd), *buffer); n <= 0 {
			pool.Put(buffer)
		}
		return !errors.Is(err, syscall.EAGAIN)
	})
	if g.countRead(n, err); n <= 0 {
		return nil, 0, cmp.Or(closed, err, io.EOF)
	}
	return buffer, n, nil
}

func (g *guestConn) countRead(n int, err error) {
	if n > 0 {
		g.reads.Add(1)
	} else if errors.Is(err, syscall.ECONNRESET) {
		g.reset.Store(true)
	}
}

func (g *guestConn) Write(p []byte) (int, error) {
	// Count before writing, so that a write in progress is never missed.
	g.writes.Add(1)
	n, err := g.Conn.Write(p)
	if n == 0 && err != nil {
		g.writes.Add(^uint64(0))
	}
	return n, err
}

// beginCall returns a function to use after a disconnect. It reports whether the guest died
// without reading the call, which happens because a killed sandbox closes its socket late.
func (g *guestConn) beginCall() (undelivered func() bool) {
	reads, writes := g.reads.Load(), g.writes.Load()
	return func() bool { return g.reads.Load() == reads && (g.reset.Load() || g.writes.Load() == writes) }
}

func (g *guestConn) dial(context.Context, string) (net.Conn, error) {
	if g.dialled.Swap(true) {
		g.onClose(g)
		return nil, net.ErrClosed
	}
	return g, nil
}

func (g *guestConn) Close() error {
	g.onClose(g)
	return g.Conn.Close()
}

// abort closes the socket before the client. Otherwise gRPC waits five seconds to send GOAWAY,
// and a guest that does not read could hold hundreds of connections and their buffers.
func (g *guestConn) abort() {
	g.Conn.Close()
	go g.client.Close()
}
