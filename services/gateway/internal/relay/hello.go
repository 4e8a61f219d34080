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

// ErrBadHello means that a TLS ClientHello could not be parsed.
var ErrBadHello = errors.New("the TLS hello is malformed or too large")

// StartsTLS reports whether the next bytes start a TLS handshake record. It waits for at most two bytes.
func StartsTLS(from *bufio.Reader) bool {
	const handshake, majorVersion = 22, 3
	if first, err := from.Peek(1); err != nil || first[0] != handshake {
		return false
	}
	start, err := from.Peek(2)
	return err == nil && start[1] == majorVersion
}

// CheckServerName returns a reader of the same stream, which fails if the stream starts with a TLS
// ClientHello whose server name check rejects. The check waits for the first Read, because in some
// protocols the server sends first.
func CheckServerName(from io.Reader, check func(name string) error) io.Reader {
	return &checkingReader{from: bufio.NewReader(from), check: check}
}

type checkingReader struct {
	from  *bufio.Reader
	check func(string) error
	all   io.Reader
	err   error
}

func (c *checkingReader) Read(p []byte) (int, error) {
	if c.all == nil {
		// Peek returns an error only once, so return it here. Otherwise a reset would look like EOF.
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
func (c *checkingReader) checkHello(from io.Reader) error {
	result := ErrBadHello
	_ = tls.Server(readOnlyConn{from: from}, &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		result = c.check(hello.ServerName)
		return nil, io.EOF
	}}).Handshake()
	return result
}

// readOnlyConn implements the methods that a TLS handshake uses, and discards what is written.
type readOnlyConn struct {
	net.Conn
	from io.Reader
}

func (m readOnlyConn) Read(p []byte) (int, error) { return m.from.Read(p) }
func (readOnlyConn) Write(p []byte) (int, error)  { return len(p), nil }
