package web

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"time"

	"github.com/coppice/coppice/internal/upstream"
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
		http1:      newTransport((*http.Protocols).SetHTTP1),
		http2:      newTransport((*http.Protocols).SetHTTP1, (*http.Protocols).SetHTTP2),
		plainHTTP2: newTransport((*http.Protocols).SetUnencryptedHTTP2),
	}
}

func (t *transports) matching(in *http.Request) *http.Transport {
	switch {
	case in.ProtoMajor < 2:
		return t.http1
	case in.TLS == nil:
		return t.plainHTTP2
	}
	return t.http2
}
