// Package limit bounds a session's connections and bandwidth.
package limit

import (
	"context"
	"net"

	"golang.org/x/time/rate"
)

// chunk is the most that a throttled connection moves in one step.
const chunk = 64 << 10

// Slots counts things of which there may be only so many.
type Slots chan struct{}

// Take takes a slot if one is free.
func (s Slots) Take() bool {
	select {
	case s <- struct{}{}:
		return true
	default:
		return false
	}
}

// Release gives a slot back.
func (s Slots) Release() { <-s }

// Bandwidth returns a limiter for so many bytes a second, or for zero, nil.
func Bandwidth(bytesPerSecond uint64) *rate.Limiter {
	if bytesPerSecond == 0 {
		return nil
	}
	return rate.NewLimiter(rate.Limit(bytesPerSecond), max(chunk, int(bytesPerSecond/10)))
}

// Conn is a TCP connection that holds a slot, and ends with its sandbox.
type Conn struct {
	net.Conn
	tcp       *net.TCPConn
	life      context.Context
	end       context.CancelFunc
	bandwidth *rate.Limiter
}

// Hold ties tcp to ctx and to a slot that has been taken. Bandwidth may be nil.
func Hold(ctx context.Context, tcp *net.TCPConn, slots Slots, bandwidth *rate.Limiter) *Conn {
	c := &Conn{Conn: tcp, tcp: tcp, bandwidth: bandwidth}
	c.life, c.end = context.WithCancel(ctx)
	context.AfterFunc(c.life, func() {
		c.Abort()
		slots.Release()
	})
	return c
}

// Context ends when the connection does.
func (c *Conn) Context() context.Context { return c.life }

// Close ends the connection in good order.
func (c *Conn) Close() error {
	defer c.end()
	return c.tcp.Close()
}

// Abort resets the connection, so that the peer cannot take a part for the whole.
func (c *Conn) Abort() {
	_, _ = c.tcp.SetLinger(0), c.Close()
}

// CloseWrite ends one direction.
func (c *Conn) CloseWrite() error { return c.tcp.CloseWrite() }

func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.tcp.Read(p[:min(len(p), chunk)])
	if err == nil {
		err = c.spend(n)
	}
	return n, err
}

func (c *Conn) Write(p []byte) (written int, err error) {
	for written < len(p) && err == nil {
		n := min(len(p)-written, chunk)
		if err = c.spend(n); err == nil {
			n, err = c.tcp.Write(p[written : written+n])
			written += n
		}
	}
	return written, err
}

func (c *Conn) spend(n int) error {
	if c.bandwidth == nil {
		return nil
	}
	return c.bandwidth.WaitN(c.life, n)
}
