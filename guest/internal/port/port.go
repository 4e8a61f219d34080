// Package port relays TCP connections to servers inside the sandbox, as resumable streams.
package port

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"syscall"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/guest/internal/stream"
	"github.com/coppice/coppice/guest/internal/transfer"
	"github.com/coppice/coppice/internal/guestnet"
)

const (
	// dialTimeout ends the wait for a server whose backlog is full.
	dialTimeout = 10 * time.Second
	chunkSize   = 32 << 10
)

// hosts are the addresses on which a server may be listening.
var hosts = []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback(), guestnet.Guest.Addr()}

// ErrClosed is the error for calls on a connection that no longer exists.
var ErrClosed = status.Error(codes.Aborted, "the connection was closed")

// Connections holds a sandbox's open connections.
type Connections struct{ *transfer.Table }

// NewConnections returns an empty set of connections.
func NewConnections(streams *stream.Pool) Connections {
	return Connections{transfer.NewTable(streams, transfer.Kind{Plural: "connections", Max: 1024, Idle: 2 * time.Minute})}
}

// Dial opens a connection under id, unless one exists.
func (cs Connections) Dial(id string, port uint16) error {
	return cs.Open(id, func(t *transfer.Transfer) error {
		conn, err := dial(port)
		if err != nil {
			return err
		}
		t.Input, t.Output = cs.Streams.NewInput(socket{conn}), cs.Streams.NewLosslessOutput(0)
		t.Abort = func() {
			t.Output.Discard(ErrClosed)
			_ = conn.Close()
		}
		go func() {
			// The wrapper hides TCPConn.WriteTo, which would ignore the buffer.
			_, err := io.CopyBuffer(t.Output.Writer(stream.Stdout), struct{ io.Reader }{conn}, make([]byte, chunkSize))
			t.Output.End(broken(err))
		}()
		return nil
	})
}

func dial(port uint16) (*net.TCPConn, error) {
	ctx, cancel := context.WithTimeout(context.Background(), dialTimeout)
	defer cancel()
	// Keep-alive probes would wake an idle guest, and loopback never fails silently.
	dialer := net.Dialer{KeepAlive: -1}
	var first error
	for _, host := range hosts {
		conn, err := dialer.DialTCP(ctx, "tcp", netip.AddrPort{}, netip.AddrPortFrom(host, port))
		if err == nil {
			return conn, nil
		}
		if first == nil {
			first = err
		}
	}
	if errors.Is(first, syscall.ECONNREFUSED) {
		return nil, status.Errorf(codes.FailedPrecondition, "nothing listens on port %d in the session: start the server first", port)
	}
	return nil, status.Errorf(codes.FailedPrecondition, "cannot connect to port %d in the session: %v", port, first)
}

// socket is a connection's sending half.
type socket struct{ conn *net.TCPConn }

func (s socket) Write(p []byte) (int, error) {
	n, err := s.conn.Write(p)
	return n, broken(err)
}

func (s socket) Close() error { return broken(s.conn.CloseWrite()) }

func broken(err error) error {
	if err == nil {
		return nil
	}
	return status.Errorf(codes.Aborted, "the connection broke: %v", err)
}
