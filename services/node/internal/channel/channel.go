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

// What a hostile guest may cost. Messages are held to gRPC's default of 4 MiB.
const (
	maxDialsPerSecond = 50
	maxHeaderBytes    = 32 << 10
)

// Channel holds the guest's newest connection.
type Channel struct {
	listener net.Listener
	patience time.Duration

	mu      sync.Mutex
	current *grpc.ClientConn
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

	var client *grpc.ClientConn
	link := &link{Conn: conn, ended: func() { c.forget(&client) }}
	client, err := rpc.DialGuest("passthrough:guest", grpc.WithContextDialer(link.dial), grpc.WithMaxHeaderListSize(maxHeaderBytes),
		// A frozen guest answers no ping.
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: math.MaxInt64}))
	if err != nil {
		conn.Close()
		return
	}
	client.Connect()
	c.replace(client)
	if c.closed {
		c.replace(nil)
	}
}

// replace ends the current connection and puts next in its place.
func (c *Channel) replace(next *grpc.ClientConn) {
	if c.current != nil {
		go c.current.Close()
	}
	c.current = next
	if next != nil {
		close(c.arrived)
		c.arrived = make(chan struct{})
	}
}

func (c *Channel) forget(client **grpc.ClientConn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.current == *client {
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

// Conn returns the guest's connection, waiting for it to dial.
func (c *Channel) Conn(ctx context.Context) (*grpc.ClientConn, error) {
	ctx, cancel := context.WithTimeout(ctx, c.patience)
	defer cancel()
	for {
		c.mu.Lock()
		current, arrived := c.current, c.arrived
		c.mu.Unlock()
		if current != nil {
			return current, nil
		}
		select {
		case <-arrived:
		case <-ctx.Done():
			return nil, status.Error(codes.Unavailable, "the sandbox's guest daemon is not connected")
		}
	}
}
