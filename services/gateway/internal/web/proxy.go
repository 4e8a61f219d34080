// Package web is the HTTP proxy for a guest's plain and TLS connections. It checks each request against
// the session's rules, injects secrets, and streams the request to the host and the response back.
package web

import (
	"bufio"
	"context"
	"crypto/tls"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/coppice/coppice/internal/policy"
	"github.com/coppice/coppice/internal/upstream"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	"github.com/coppice/coppice/services/gateway/internal/activity"
	"github.com/coppice/coppice/services/gateway/internal/authority"
	"github.com/coppice/coppice/services/gateway/internal/enforcer"
	"github.com/coppice/coppice/services/gateway/internal/headercase"
	"github.com/coppice/coppice/services/gateway/internal/inject"
	"github.com/coppice/coppice/services/gateway/internal/limit"
)

const (
	maxRequestHeader = 64 << 10
	// headerTimeout also limits the TLS handshake. Bodies have no time limit, since
	// streams may be quiet for hours.
	headerTimeout = 30 * time.Second
	idleTimeout   = 5 * time.Minute
	maxStreams    = 250
	// receiveBuffer is how much unread upload data an HTTP/2 connection may have.
	receiveBuffer = 512 << 10
	maxFrameSize  = 64 << 10
)

// Conn is a guest's connection.
type Conn struct {
	*limit.Conn
	// Buffered reads the connection, including what has been peeked at.
	Buffered *bufio.Reader
	// Host and Port are what the guest meant to reach.
	Host string
	Port uint16
	// Refusal, if set, is the answer to any request.
	Refusal *inject.Refusal

	// http1 is the decrypted stream, unless TLS has agreed on HTTP/2. header records its current request.
	http1  *headercase.Conn
	header *headercase.Recording
}

func (c *Conn) Read(p []byte) (int, error) { return c.Buffered.Read(p) }

// recordNextHeader is called once a request has been answered.
func (c *Conn) recordNextHeader(answered *http.Request) {
	if answered.ProtoMajor == 1 {
		c.header = c.http1.Record()
	}
}

// decryptedConn tells net/http that a connection has TLS beneath it.
type decryptedConn struct {
	*headercase.Conn
	state tls.ConnectionState
}

func (c *decryptedConn) ConnectionState() tls.ConnectionState { return c.state }

// Proxy serves one sandbox, and shares no upstream connection with another.
type Proxy struct {
	enforcer   *enforcer.Enforcer
	tracker    *activity.Tracker
	server     *http.Server
	tls        *tls.Config
	transports *transports
	requests   limit.Slots
	holds      gatewayv1.HoldServiceClient
	waiting    limit.Slots
	// calls maps the callKey of each tool call that waits for approval to its *inspection.
	calls sync.Map
	// buffered counts the bytes of requests' bodies that are in memory.
	buffered *semaphore.Weighted
}

type connKey struct{}

func connOf(in *http.Request) *Conn { return in.Context().Value(connKey{}).(*Conn) }

// New returns a proxy whose upstream connections end with ctx.
func New(ctx context.Context, rules *enforcer.Enforcer, tracker *activity.Tracker, signer *authority.Authority, dialer *upstream.Dialer, holds gatewayv1.HoldServiceClient, maxRequests int) *Proxy {
	p := &Proxy{
		enforcer: rules, tracker: tracker, transports: newTransports(ctx, dialer, maxRequests), requests: make(limit.Slots, maxRequests),
		holds: holds, waiting: make(limit.Slots, maxWaiting), buffered: semaphore.NewWeighted(maxBuffered),
	}
	p.server = &http.Server{
		Handler:        http.HandlerFunc(p.handle),
		Protocols:      new(http.Protocols),
		MaxHeaderBytes: maxRequestHeader, ReadHeaderTimeout: headerTimeout, IdleTimeout: idleTimeout,
		HTTP2: &http.HTTP2Config{
			MaxConcurrentStreams: maxStreams, MaxReadFrameSize: maxFrameSize,
			MaxReceiveBufferPerConnection: receiveBuffer, MaxReceiveBufferPerStream: receiveBuffer / 2,
		},
		// Otherwise net/http would answer `OPTIONS *` without a policy check.
		DisableGeneralOptionsHandler: true,
		BaseContext:                  func(l net.Listener) context.Context { return l.(*singleConnListener).ctx },
	}
	p.server.Protocols.SetHTTP1(true)
	p.server.Protocols.SetHTTP2(true)
	p.server.Protocols.SetUnencryptedHTTP2(true)
	p.tls = &tls.Config{
		NextProtos: []string{"h2", "http/1.1"},
		GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
			// A name that will be refused gets a certificate too, so that the agent can read the reason.
			host := hello.Conn.(*Conn).Host
			if policy.IsDNSName(hello.ServerName) {
				host = policy.CanonicalHost(hello.ServerName)
			}
			certificate, err := signer.Certificate(hello.Context(), host)
			if err != nil && hello.Context().Err() == nil {
				slog.Error("cannot answer a TLS connection", "error", err)
			}
			return certificate, err
		},
	}
	return p
}

// Serve answers a connection's requests, and returns when it has ended.
func (p *Proxy) Serve(conn *Conn, secure bool) {
	conn.http1 = &headercase.Conn{Conn: conn}
	conn.header = conn.http1.Record()
	listener := &singleConnListener{conn: conn.http1, ctx: context.WithValue(conn.Context(), connKey{}, conn)}
	if secure {
		decrypted := tls.Server(conn, p.tls)
		if handshake(conn.Context(), decrypted) != nil {
			return
		}
		// net/http serves HTTP/2 over TLS only on a bare *tls.Conn.
		if state := decrypted.ConnectionState(); state.NegotiatedProtocol == "h2" {
			listener.conn = decrypted
		} else {
			conn.http1.Conn, listener.conn = decrypted, &decryptedConn{conn.http1, state}
		}
	}
	_ = p.server.Serve(listener)
	<-conn.Context().Done()
}

func handshake(ctx context.Context, conn *tls.Conn) error {
	ctx, cancel := context.WithTimeout(ctx, headerTimeout)
	defer cancel()
	return conn.HandshakeContext(ctx)
}

// singleConnListener passes a single connection to http.Server.Serve.
type singleConnListener struct {
	conn net.Conn
	ctx  context.Context
}

func (l *singleConnListener) Accept() (net.Conn, error) {
	conn := l.conn
	if l.conn = nil; conn == nil {
		return nil, net.ErrClosed
	}
	return conn, nil
}

func (*singleConnListener) Close() error   { return nil }
func (*singleConnListener) Addr() net.Addr { return &net.TCPAddr{} }
