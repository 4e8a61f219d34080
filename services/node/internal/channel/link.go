package channel

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"syscall"

	"google.golang.org/grpc"
)

// link is an accepted connection, posing as one that gRPC dials.
type link struct {
	net.Conn
	client *grpc.ClientConn
	used   atomic.Bool
	ended  func(*link)
	// reads and writes count those that moved bytes.
	reads, writes atomic.Uint64
	// reset says that the guest's end was closed with bytes that it had not read.
	reset atomic.Bool
}

func (l *link) Read(p []byte) (int, error) {
	n, err := l.Conn.Read(p)
	if n > 0 {
		l.reads.Add(1)
	} else if errors.Is(err, syscall.ECONNRESET) {
		l.reset.Store(true)
	}
	return n, err
}

func (l *link) Write(p []byte) (int, error) {
	// Counted first, so that a write which is still under way is never taken for none.
	l.writes.Add(1)
	n, err := l.Conn.Write(p)
	if n == 0 && err != nil {
		l.writes.Add(^uint64(0))
	}
	return n, err
}

// mark returns a check for after the connection has ended: whether the guest died without
// reading the call that begins now. A killed sandbox takes a while to close its socket.
func (l *link) mark() (unread func() bool) {
	reads, writes := l.reads.Load(), l.writes.Load()
	return func() bool { return l.reads.Load() == reads && (l.reset.Load() || l.writes.Load() == writes) }
}

func (l *link) dial(context.Context, string) (net.Conn, error) {
	if l.used.Swap(true) {
		l.ended(l)
		return nil, net.ErrClosed
	}
	return l, nil
}

func (l *link) Close() error {
	l.ended(l)
	return l.Conn.Close()
}

// cut closes the socket first. gRPC would wait five seconds to say goodbye to a guest
// that does not read, which could so keep hundreds of connections and their buffers.
func (l *link) cut() {
	l.Conn.Close()
	go l.client.Close()
}
