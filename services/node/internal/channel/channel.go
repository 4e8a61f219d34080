// Package channel is the host's end of a guest daemon's connection. The guest
// dials, and the host is then the gRPC client.
package channel

import (
	"context"
	"errors"
	"io/fs"
	"math"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
)

// What a hostile guest may cost.
const (
	maxDialsPerSecond = 50
	maxHeaderBytes    = 32 << 10
	// maxDecoded is the largest answer that the node reads itself. Decoded, one of
	// empty entries takes forty times its size.
	maxDecoded = 256 << 10
	// MaxRelayed is the largest answer that is passed on as bytes.
	MaxRelayed = 4 << 20
)

// Channel holds the guest's newest connection.
type Channel struct {
	listener net.Listener
	patience time.Duration

	mu      sync.Mutex
	current *link
	// arrived is closed when current is next set.
	arrived chan struct{}
	closed  bool
}

// Listen waits for a guest at path. A call waits up to patience for it to dial.
func Listen(path string, patience time.Duration) (*Channel, error) {
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, err
	}
	// Its directory guards the socket, so that a driver can let another user in.
	if err := os.Chmod(path, 0o666); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	c := &Channel{listener: listener, patience: patience, arrived: make(chan struct{})}
	go c.accept()
	return c, nil
}

func (c *Channel) accept() {
	dials := rate.NewLimiter(maxDialsPerSecond, maxDialsPerSecond)
	for dials.Wait(context.Background()) == nil {
		conn, err := c.listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err == nil {
			c.adopt(conn)
		}
	}
}

func (c *Channel) adopt(conn net.Conn) {
	c.mu.Lock()
	defer c.mu.Unlock()

	l := &link{Conn: conn, ended: c.forget}
	var err error
	l.client, err = rpc.DialGuest("passthrough:guest", grpc.WithContextDialer(l.dial),
		grpc.WithMaxHeaderListSize(maxHeaderBytes), grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxDecoded)),
		// A frozen guest answers no ping.
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: math.MaxInt64}))
	if err != nil {
		conn.Close()
		return
	}
	l.client.Connect()
	c.replace(l)
	if c.closed {
		c.replace(nil)
	}
}

// replace ends the current connection and puts next in its place.
func (c *Channel) replace(next *link) {
	if c.current != nil {
		c.current.cut()
	}
	c.current = next
	if next != nil {
		close(c.arrived)
		c.arrived = make(chan struct{})
	}
}

func (c *Channel) forget(l *link) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.current == l {
		c.replace(nil)
	}
}

// Drop ends the current connection, so that calls wait for the guest's next.
func (c *Channel) Drop() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.replace(nil)
}

// Close stops listening, and ends the calls in progress.
func (c *Channel) Close() {
	c.listener.Close()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
	c.replace(nil)
}

// Call makes a call that can be repeated, again if the connection ends under it.
func (c *Channel) Call(ctx context.Context, call func(context.Context, *grpc.ClientConn) error) error {
	for {
		conn, err := c.Conn(ctx)
		if err != nil {
			return err
		}
		if err = call(ctx, conn); !CutOff(err) || rpc.Sleep(ctx, time.Millisecond) != nil {
			return err
		}
	}
}

// CutOff reports whether err may come of the end of a connection.
func CutOff(err error) bool {
	code := status.Code(err)
	return code == codes.Unavailable || code == codes.Canceled
}

// Disarm returns an error of a guest's, less what would pass for Coppice's own word. A
// call that is refused for its key or is told when to come back is only sampled in the
// audit log, and clients act on both.
func Disarm(err error) error {
	code := status.Code(err)
	if code >= codes.Unauthenticated {
		code = codes.Unknown
	}
	return status.Error(code, status.Convert(err).Message())
}

// Conn returns the guest's connection, waiting for it to dial.
func (c *Channel) Conn(ctx context.Context) (*grpc.ClientConn, error) {
	conn, _, err := c.ConnForCall(ctx)
	return conn, err
}

// ConnForCall is Conn for one call. If that is cut off, unread reports whether the guest
// never got it.
func (c *Channel) ConnForCall(ctx context.Context) (_ *grpc.ClientConn, unread func() bool, _ error) {
	ctx, cancel := context.WithTimeout(ctx, c.patience)
	defer cancel()
	for {
		c.mu.Lock()
		current, arrived := c.current, c.arrived
		c.mu.Unlock()
		if current != nil {
			return current.client, current.mark(), nil
		}
		select {
		case <-arrived:
		case <-ctx.Done():
			return nil, nil, status.Error(codes.Unavailable, "the sandbox's guest daemon is not connected")
		}
	}
}
