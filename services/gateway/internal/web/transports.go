package web

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"net/http/httptrace"
	"strings"
	"time"

	"github.com/coppice/coppice/internal/upstream"
	"github.com/coppice/coppice/services/gateway/internal/headercase"
	"github.com/coppice/coppice/services/gateway/internal/limit"
)

const (
	maxResponseHeader = 256 << 10
	maxIdle           = 64
	upstreamIdle      = time.Minute
)

var errTooManyDials = errors.New("too many upstream connections")

// transports holds one transport for each HTTP version, so that the host gets the version that the guest
// used.
type transports struct {
	http1, http2, plainHTTP2 *http.Transport
}

func newTransports(ctx context.Context, dialer *upstream.Dialer, maxRequests int) *transports {
	// A dial outlives a cancelled request, so requests alone would not bound them.
	slots := make(limit.Slots, maxRequests+3*maxIdle)
	dial := func(_ context.Context, _, hostPort string) (net.Conn, error) {
		if !slots.TryAcquire() {
			return nil, errTooManyDials
		}
		tcp, err := dialer.Dial(ctx, hostPort)
		if err != nil {
			slots.Release()
			return nil, err
		}
		return limit.NewConn(ctx, tcp, slots, nil), nil
	}
	newTransport := func(protocols ...func(*http.Protocols, bool)) *http.Transport {
		transport := &http.Transport{
			DialContext:        dial,
			Protocols:          new(http.Protocols),
			TLSClientConfig:    &tls.Config{RootCAs: dialer.Roots, ClientSessionCache: tls.NewLRUClientSessionCache(maxIdle)},
			DisableCompression: true,
			MaxIdleConns:       maxIdle, MaxIdleConnsPerHost: maxIdle, IdleConnTimeout: upstreamIdle,
			TLSHandshakeTimeout: headerTimeout, ExpectContinueTimeout: time.Second,
			MaxResponseHeaderBytes: maxResponseHeader,
			HTTP2:                  &http.HTTP2Config{MaxReceiveBufferPerStream: 2 * receiveBuffer, MaxReadFrameSize: maxFrameSize},
		}
		for _, set := range protocols {
			set(transport.Protocols, true)
		}
		return transport
	}
	return &transports{
		http1:      recordHeaders(newTransport((*http.Protocols).SetHTTP1)),
		http2:      newTransport((*http.Protocols).SetHTTP1, (*http.Protocols).SetHTTP2),
		plainHTTP2: newTransport((*http.Protocols).SetUnencryptedHTTP2),
	}
}

// recordHeaders makes each connection of an HTTP/1 transport a *headercase.Conn. That has to be above TLS,
// so the handshake is done here.
func recordHeaders(transport *http.Transport) *http.Transport {
	dial := transport.DialContext
	transport.DialContext = func(ctx context.Context, network, hostPort string) (net.Conn, error) {
		conn, err := dial(ctx, network, hostPort)
		if err != nil {
			return nil, err
		}
		return &headercase.Conn{Conn: conn}, nil
	}
	transport.DialTLSContext = func(ctx context.Context, network, hostPort string) (net.Conn, error) {
		conn, err := dial(ctx, network, hostPort)
		if err != nil {
			return nil, err
		}
		config := transport.TLSClientConfig.Clone()
		config.ServerName, _, _ = strings.Cut(hostPort, ":")
		decrypted := tls.Client(conn, config)
		if err := handshake(ctx, decrypted); err != nil {
			_ = conn.Close()
			return nil, err
		}
		return &headercase.Conn{Conn: decrypted}, nil
	}
	return transport
}

// roundTrip sends out in the HTTP version of in. It follows no redirects, and skips 1xx responses. For
// HTTP/1, it also returns the response's header as it was sent.
func (t *transports) roundTrip(in, out *http.Request) (_ *http.Response, header *headercase.Recording, _ error) {
	transport := t.http2
	switch {
	case in.ProtoMajor < 2:
		transport = t.http1
		out = out.WithContext(httptrace.WithClientTrace(out.Context(), &httptrace.ClientTrace{
			GotConn: func(got httptrace.GotConnInfo) { header = got.Conn.(*headercase.Conn).Record() },
		}))
	case in.TLS == nil:
		transport = t.plainHTTP2
	}
	response, err := transport.RoundTrip(out)
	return response, header, err
}
