// Package limit bounds a session's connections and bandwidth.
package limit

import (
	"context"
	"net"

	"golang.org/x/time/rate"
)

// chunkSize is the most that a throttled connection moves in one step.
const chunkSize = 64 << 10

// Slots is a semaphore that never blocks.
type Slots chan struct{}

// TryAcquire takes a slot if one is free.
func (s Slots) TryAcquire() bool {
	select {
	case s <- struct{}{}:
		return true
	default:
		return false
	}
}

// Release gives a slot back.
func (s Slots) Release() { <-s }

// Bandwidth returns a limiter for the given rate, or nil if that is zero.
func Bandwidth(bytesPerSecond uint64) *rate.Limiter {
	if bytesPerSecond == 0 {
		return nil
	}
	return rate.NewLimiter(rate.Limit(bytesPerSecond), max(chunkSize, int(bytesPerSecond/10)))
}

// Conn is a TCP connection that holds a slot, and ends with its sandbox.
type Conn struct {
	net.Conn
	tcp       *net.TCPConn
	ctx       context.Context
	cancel    context.CancelFunc
	bandwidth *rate.Limiter
}

// NewConn wraps tcp, which is aborted when ctx ends. The caller must have acquired a slot, which is
// released when the connection ends. bandwidth may be nil.
func NewConn(ctx context.Context, tcp *net.TCPConn, slots Slots, bandwidth *rate.Limiter) *Conn {
	c := &Conn{Conn: tcp, tcp: tcp, bandwidth: bandwidth}
	c.ctx, c.cancel = context.WithCancel(ctx)
	context.AfterFunc(c.ctx, func() {
		c.Abort()
		slots.Release()
	})
	return c
}

// Context ends when the connection does.
func (c *Conn) Context() context.Context { return c.ctx }

// Close closes the connection gracefully.
func (c *Conn) Close() error {
	defer c.cancel()
	return c.tcp.Close()
}

// Abort resets the connection, so that the peer cannot mistake truncated data for a complete stream.
func (c *Conn) Abort() {
	_, _ = c.tcp.SetLinger(0), c.Close()
}

// CloseWrite ends one direction.
func (c *Conn) CloseWrite() error { return c.tcp.CloseWrite() }

func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.tcp.Read(p[:min(len(p), chunkSize)])
	if err == nil {
		err = c.throttle(n)
	}
	return n, err
}

func (c *Conn) Write(p []byte) (written int, err error) {
	for written < len(p) && err == nil {
		n := min(len(p)-written, chunkSize)
		if err = c.throttle(n); err == nil {
			n, err = c.tcp.Write(p[written : written+n])
			written += n
		}
	}
	return written, err
}

func (c *Conn) throttle(n int) error {
	if c.bandwidth == nil {
		return nil
	}
	return c.bandwidth.WaitN(c.ctx, n)
}
