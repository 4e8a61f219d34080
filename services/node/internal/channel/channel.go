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

// These limit the resources that a hostile guest can consume.
const (
	maxDialsPerSecond = 50
	maxHeaderBytes    = 32 << 10
	// maxDecoded is the largest response that the node decodes itself. A message full of empty
	// entries takes forty times its encoded size in memory.
	maxDecoded = 256 << 10
	// MaxRelayed is the largest response that the node relays without decoding.
	MaxRelayed = 4 << 20
)

// Channel holds the guest's newest connection.
type Channel struct {
	listener       net.Listener
	connectTimeout time.Duration

	mu      sync.Mutex
	current *guestConn
	// connected is closed when current is next set.
	connected chan struct{}
	closed    bool
}

// Listen waits for a guest at path. A call waits up to connectTimeout for the guest to connect.
func Listen(path string, connectTimeout time.Duration) (*Channel, error) {
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, err
	}
	// The directory's permissions control access, so that a driver can grant it to another user.
	if err := os.Chmod(path, 0o666); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	c := &Channel{listener: listener, connectTimeout: connectTimeout, connected: make(chan struct{})}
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
			c.use(conn)
		}
	}
}

func (c *Channel) use(conn net.Conn) {
	c.mu.Lock()
	defer c.mu.Unlock()

	g := &guestConn{Conn: rpc.GrowSendBuffer(conn), onClose: c.forget}
	var err error
	g.client, err = rpc.DialGuest("passthrough:guest", grpc.WithContextDialer(g.dial),
		grpc.WithMaxHeaderListSize(maxHeaderBytes), grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxDecoded)),
		// Disable keepalive, because a frozen guest cannot answer pings.
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: math.MaxInt64}))
	if err != nil {
		conn.Close()
		return
	}
	g.client.Connect()
	c.replace(g)
	if c.closed {
		c.replace(nil)
	}
}

// replace ends the current connection and puts next in its place.
func (c *Channel) replace(next *guestConn) {
	if c.current != nil {
		c.current.abort()
	}
	c.current = next
	if next != nil {
		close(c.connected)
		c.connected = make(chan struct{})
	}
}

func (c *Channel) forget(g *guestConn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.current == g {
		c.replace(nil)
	}
}

// Drop closes the current connection, so that calls wait for the guest to reconnect.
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

// IsDisconnect reports whether a closed connection may have caused err.
func IsDisconnect(err error) bool {
	code := status.Code(err)
	return code == codes.Unavailable || code == codes.Canceled
}

// SanitizeError removes the parts of a guest's error that could impersonate Coppice: the code
// Unauthenticated, and details such as RetryInfo. Clients act on both, and the audit log
// records only a sample of the calls that fail with them.
func SanitizeError(err error) error {
	code := status.Code(err)
	if code >= codes.Unauthenticated {
		code = codes.Unknown
	}
	return status.Error(code, status.Convert(err).Message())
}

// Conn waits for the guest to connect, and returns the connection for one call. If that call
// is disconnected, undelivered reports whether the guest never received it.
func (c *Channel) Conn(ctx context.Context) (_ grpc.ClientConnInterface, undelivered func() bool, _ error) {
	ctx, cancel := context.WithTimeout(ctx, c.connectTimeout)
	defer cancel()
	for {
		c.mu.Lock()
		current, connected := c.current, c.connected
		c.mu.Unlock()
		if current != nil {
			return current.client, current.beginCall(), nil
		}
		select {
		case <-connected:
		case <-ctx.Done():
			return nil, nil, status.Error(codes.Unavailable, "the sandbox's guest daemon is not connected")
		}
	}
}
