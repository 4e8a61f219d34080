package channel

import (
	"context"
	"net"
	"sync/atomic"

	"google.golang.org/grpc"
)

// link is an accepted connection, posing as one that gRPC dials.
type link struct {
	net.Conn
	client *grpc.ClientConn
	used   atomic.Bool
	ended  func(*link)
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
