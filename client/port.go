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

	"github.com/coppice/coppice/internal/payload"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Conn is a TCP connection to a server in a session. It survives outages and
// the session's sleep, and keeps a running session awake until it is closed.
type Conn struct {
	// Conn is the pipe from which the server's bytes are read.
	net.Conn
	// Wait makes writes wait for a session that somebody has paused or suspended, instead of
	// waking it. Set it before the first write.
	Wait bool

	client   *Client
	name     *coppicev1.Connection
	lifetime context.Context
	close    func() error
	// readErr is why the server's stream ended. It is set before the pipe closes.
	readErr error

	writeDeadline atomic.Pointer[time.Time]
	writing       sync.Mutex
	written       uint64
	// writeErr is the error of a failed write. It is final, because any part of that write may
	// have arrived.
	writeErr error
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
	lifetime, end := context.WithCancel(shareShutdown(ctx))
	reader, writer := net.Pipe()
	conn := &Conn{Conn: reader, client: c, name: opened.GetConnection(), lifetime: lifetime}
	conn.writeDeadline.Store(&time.Time{})
	conn.close = sync.OnceValue(func() error {
		_ = reader.Close() // never fails
		end()
		ctx, cancel := context.WithTimeout(ctx, connectTimeout)
		defer cancel()
		_, err := c.Ports.CloseConnection(ctx, &coppicev1.CloseConnectionRequest{Connection: conn.name})
		return err
	})
	go func() {
		defer writer.Close()
		conn.readErr = conn.receive(writer)
	}()
	return conn, nil
}

func (c *Conn) receive(w io.Writer) error {
	var offset uint64
	return c.client.withRetries(c.lifetime, func(ctx context.Context, progressed func()) error {
		stream, err := c.client.Ports.ReadConnection(ctx, &coppicev1.ReadConnectionRequest{Connection: c.name, Offset: offset}, pooled)
		if err != nil {
			return err
		}
		// A connection may carry no data for a long time, so the header alone ends an outage.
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
			payload.Free(response.GetData())
		}
	})
}

// Read returns io.EOF only if the server closed the connection cleanly.
func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	switch {
	case errors.Is(err, io.EOF):
		err = c.readErr
	case errors.Is(err, io.ErrClosedPipe):
		err = net.ErrClosed
	}
	return n, err
}

// Write returns once the session has the bytes. After one write has failed, every
// later one fails too.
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

// CloseWrite tells the server that no more data will be sent.
func (c *Conn) CloseWrite() error {
	c.writing.Lock()
	defer c.writing.Unlock()
	return c.send(nil, true)
}

func (c *Conn) send(data []byte, last bool) error {
	if c.writeErr != nil {
		return c.writeErr
	}
	ctx, deadline := c.lifetime, *c.writeDeadline.Load()
	if !deadline.IsZero() {
		var cancel func()
		ctx, cancel = context.WithDeadline(ctx, deadline)
		defer cancel()
	}
	_, c.writeErr = c.client.Ports.WriteConnection(ctx, &coppicev1.WriteConnectionRequest{Connection: c.name, Offset: c.written, Data: data, Close: last, Wait: c.Wait}, pooled)
	switch {
	case c.writeErr == nil:
		c.written += uint64(len(data))
	case c.lifetime.Err() != nil:
		c.writeErr = net.ErrClosed
	case ctx.Err() != nil:
		c.writeErr = os.ErrDeadlineExceeded
	}
	return c.writeErr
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
