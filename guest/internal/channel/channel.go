// Package channel maintains the daemon's single connection to the host. The daemon dials, but is
// the gRPC server on that connection, so Channel implements net.Listener.
package channel

import (
	"fmt"
	"net"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// The pause between attempts stays short because a restore waits for it.
	firstPause = time.Millisecond
	maxPause   = 100 * time.Millisecond
)

// Channel is a net.Listener that has one connection at a time.
type Channel struct {
	address   address
	dial      func() (net.Conn, error)
	free      chan struct{} // holds a token while there is no connection
	connected atomic.Bool

	pause time.Duration
	// answered is whether the host has sent anything on the last connection.
	answered atomic.Bool
}

// New returns the channel to "unix:PATH" or "vsock:PORT".
func New(target string) (*Channel, error) {
	c := &Channel{address: address(target), free: make(chan struct{}, 1)}
	c.free <- struct{}{}
	kind, location, _ := strings.Cut(target, ":")
	port, err := strconv.ParseUint(location, 10, 32)
	switch {
	case kind == "unix" && location != "":
		c.dial = func() (net.Conn, error) { return dialUnix(location) }
	case kind == "vsock" && err == nil:
		c.dial = func() (net.Conn, error) { return dialVsock(uint32(port), c.address) }
	default:
		return nil, fmt.Errorf("%q is not a channel: use unix:PATH or vsock:PORT", target)
	}
	return c, nil
}

// Connected reports whether there is a connection to the host.
func (c *Channel) Connected() bool { return c.connected.Load() }

// Accept waits for the previous connection to end, and then dials until it succeeds.
func (c *Channel) Accept() (net.Conn, error) {
	<-c.free
	// A host that accepts and hangs up at once must not make the daemon spin.
	if c.answered.Swap(false) {
		c.pause = 0
	}
	for {
		time.Sleep(c.pause)
		c.pause = min(max(2*c.pause, firstPause), maxPause)
		if conn, err := c.dial(); err == nil {
			c.connected.Store(true)
			return &connection{Conn: conn, answered: &c.answered, ended: sync.OnceFunc(func() {
				c.connected.Store(false)
				c.free <- struct{}{}
			})}, nil
		}
	}
}

// Close does nothing: the channel lasts as long as the sandbox.
func (c *Channel) Close() error { return nil }

// Addr returns the host's address.
func (c *Channel) Addr() net.Addr { return c.address }

type address string

func (a address) Network() string { return "channel" }
func (a address) String() string  { return string(a) }

type connection struct {
	net.Conn
	answered *atomic.Bool
	ended    func()
}

func (c *connection) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n > 0 {
		c.answered.Store(true)
	}
	return n, err
}

func (c *connection) Close() error {
	defer c.ended()
	return c.Conn.Close()
}
