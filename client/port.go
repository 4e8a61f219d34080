package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Conn is a TCP connection to a server in a session. It carries on across outages
// and while the session sleeps, and keeps a running session awake until it is closed.
type Conn struct {
	// Conn is the pipe that the server's bytes come out of.
	net.Conn
	// Wait has writes wait for a session that somebody has paused or suspended, in place of
	// waking it. Set it before the first.
	Wait bool

	client *Client
	name   *coppicev1.Connection
	life   context.Context
	close  func() error
	// ended is why the server's bytes ended. It is set before the pipe closes.
	ended error

	writeDeadline atomic.Pointer[time.Time]
	writing       sync.Mutex
	written       uint64
	// broken is the failure of a write, of which any part may have arrived.
	broken error
}

// PortURL is where the edge serves a port of the session with that id.
func (c *Client) PortURL(sessionID string, port uint16) (string, error) {
	scheme, domain, ok := strings.Cut(c.config.EdgeURL, "://")
	if !ok {
		return "", errNoEdge
	}
	return fmt.Sprintf("%s://%d-%s.%s", scheme, port, sessionID, domain), nil
}

// Dial connects to a port in a session, waking it. As with a net.Dialer, ctx bounds
// only the connecting.
func (c *Client) Dial(ctx context.Context, session string, port uint16) (*Conn, error) {
	opened, err := c.Ports.OpenConnection(ctx, &coppicev1.OpenConnectionRequest{Session: session, Port: uint32(port)})
	if err != nil {
		return nil, err
	}
	ctx = context.WithoutCancel(ctx)
	life, end := context.WithCancel(shareShutdown(ctx))
	near, far := net.Pipe()
	conn := &Conn{Conn: near, client: c, name: opened.GetConnection(), life: life}
	conn.writeDeadline.Store(&time.Time{})
	conn.close = sync.OnceValue(func() error {
		_ = near.Close() // never fails
		end()
		ctx, cancel := context.WithTimeout(ctx, connectTimeout)
		defer cancel()
		_, err := c.Ports.CloseConnection(ctx, &coppicev1.CloseConnectionRequest{Connection: conn.name})
		return err
	})
	go func() {
		defer far.Close()
		conn.ended = conn.receive(far)
	}()
	return conn, nil
}

func (c *Conn) receive(w io.Writer) error {
	var offset uint64
	return c.client.repeat(c.life, func(ctx context.Context, progressed func()) error {
		stream, err := c.client.Ports.ReadConnection(ctx, &coppicev1.ReadConnectionRequest{Connection: c.name, Offset: offset})
		if err != nil {
			return err
		}
		// A connection may be silent for long, so it is the header that ends an outage.
		if header, _ := stream.Header(); header != nil {
			progressed()
		}
		for {
			response, err := stream.Recv()
			if err != nil {
				return err
			}
			if wait := response.GetWaiting(); wait != nil {
				if err := waitForSession(ctx, wait); err != nil {
					return err
				}
				continue
			}
			if _, err := w.Write(response.GetData()); err != nil {
				return callerError{err}
			}
			offset += uint64(len(response.GetData()))
		}
	})
}

// Read returns io.EOF only if the server closed the connection in order.
func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	switch {
	case errors.Is(err, io.EOF):
		err = c.ended
	case errors.Is(err, io.ErrClosedPipe):
		err = net.ErrClosed
	}
	return n, err
}

// Write returns once the session has the bytes. After one write has failed, all do.
func (c *Conn) Write(p []byte) (n int, err error) {
	c.writing.Lock()
	defer c.writing.Unlock()
	for chunk := range slices.Chunk(p, inputChunk) {
		if err := c.send(chunk, false); err != nil {
			return n, err
		}
		n += len(chunk)
	}
	return n, nil
}

// CloseWrite tells the server that no more will come.
func (c *Conn) CloseWrite() error {
	c.writing.Lock()
	defer c.writing.Unlock()
	return c.send(nil, true)
}

func (c *Conn) send(data []byte, last bool) error {
	if c.broken != nil {
		return c.broken
	}
	ctx, deadline := c.life, *c.writeDeadline.Load()
	if !deadline.IsZero() {
		var cancel func()
		ctx, cancel = context.WithDeadline(ctx, deadline)
		defer cancel()
	}
	_, c.broken = c.client.Ports.WriteConnection(ctx, &coppicev1.WriteConnectionRequest{Connection: c.name, Offset: c.written, Data: data, Close: last, Wait: c.Wait})
	switch {
	case c.broken == nil:
		c.written += uint64(len(data))
	case c.life.Err() != nil:
		c.broken = net.ErrClosed
	case ctx.Err() != nil:
		c.broken = os.ErrDeadlineExceeded
	}
	return c.broken
}

// Close closes both directions.
func (c *Conn) Close() error { return c.close() }

// SetWriteDeadline bounds the writes that begin after it.
func (c *Conn) SetWriteDeadline(t time.Time) error {
	c.writeDeadline.Store(&t)
	return nil
}

// SetDeadline sets both deadlines.
func (c *Conn) SetDeadline(t time.Time) error {
	return errors.Join(c.SetWriteDeadline(t), c.SetReadDeadline(t))
}
