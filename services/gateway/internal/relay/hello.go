package relay

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"
)

// maxHelloSize is several times that of a hello with post-quantum key shares.
const maxHelloSize = 64 << 10

// ErrBadHello is the start of a TLS handshake that could not be read.
var ErrBadHello = errors.New("the TLS hello is malformed or too large")

// StartsTLS reports whether the next bytes are those of a TLS handshake record. It
// waits for no more of them than it takes to tell.
func StartsTLS(from *bufio.Reader) bool {
	const handshake, majorVersion = 22, 3
	if first, err := from.Peek(1); err != nil || first[0] != handshake {
		return false
	}
	start, err := from.Peek(2)
	return err == nil && start[1] == majorVersion
}

// CheckServerName returns all the bytes of a stream, unless it begins with a TLS
// hello whose server name check refuses. It reads nothing until it is read, since
// in some protocols the server speaks first.
func CheckServerName(from io.Reader, check func(name string) error) io.Reader {
	return &checked{from: bufio.NewReader(from), check: check}
}

type checked struct {
	from  *bufio.Reader
	check func(string) error
	all   io.Reader
	err   error
}

func (c *checked) Read(p []byte) (int, error) {
	if c.all == nil {
		// Peek gives up the error that it meets, and a reset must not pass for an end.
		if _, err := c.from.Peek(1); err != nil {
			return 0, err
		}
		var hello bytes.Buffer
		if StartsTLS(c.from) {
			c.err = c.checkHello(io.TeeReader(io.LimitReader(c.from, maxHelloSize), &hello))
		}
		c.all = io.MultiReader(&hello, c.from)
	}
	if c.err != nil {
		return 0, c.err
	}
	return c.all.Read(p)
}

// checkHello lets crypto/tls do the parsing, and stops it once it has the name.
func (c *checked) checkHello(from io.Reader) error {
	result := ErrBadHello
	_ = tls.Server(mute{from: from}, &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		result = c.check(hello.ServerName)
		return nil, io.EOF
	}}).Handshake()
	return result
}

// mute is as much of a connection as a handshake uses, and says nothing.
type mute struct {
	net.Conn
	from io.Reader
}

func (m mute) Read(p []byte) (int, error) { return m.from.Read(p) }
func (mute) Write(p []byte) (int, error)  { return len(p), nil }
