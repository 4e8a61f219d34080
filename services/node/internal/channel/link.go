package channel

import (
	"context"
	"net"
	"sync/atomic"
)

// link is an accepted connection, posing as one that gRPC dials.
type link struct {
	net.Conn
	used  atomic.Bool
	ended func()
}

func (l *link) dial(context.Context, string) (net.Conn, error) {
	if l.used.Swap(true) {
		l.ended()
		return nil, net.ErrClosed
	}
	return l, nil
}

func (l *link) Close() error {
	l.ended()
	return l.Conn.Close()
}
