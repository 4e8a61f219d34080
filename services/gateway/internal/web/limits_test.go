package web

import (
	"bytes"
	"crypto/tls"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/upstream"
)

func TestTheLimitsOfBodiesInMemory(t *testing.T) {
	proxy := New(t.Context(), nil, nil, nil, &upstream.Dialer{}, nil, 1)
	keep := func(size int, announced int64) (*inspection, error) {
		v := &inspection{Proxy: proxy, w: httptest.NewRecorder(), in: &http.Request{ContentLength: announced}, body: io.NopCloser(bytes.NewReader(make([]byte, size)))}
		return v, v.buffer()
	}
	for _, announced := range []int64{-1, 16*units.MiB + 1} {
		v, err := keep(16*units.MiB+1, announced)
		assert.ErrorContains(t, err, "over 16 MiB")
		v.end()
	}
	var last *inspection
	for range 64 / 16 {
		var err error
		last, err = keep(16*units.MiB, 16*units.MiB)
		require.NoError(t, err)
	}
	_, err := keep(1, 1)
	assert.ErrorContains(t, err, "already has 64 MiB")
	last.end()
	_, err = keep(1, 1)
	assert.NoError(t, err)
}

func TestTheTimeoutsForASilentGuest(t *testing.T) {
	for name, c := range map[string]struct {
		secure bool
		sent   string
		most   time.Duration
	}{
		"handshake": {true, "", 30 * time.Second},
		"header":    {false, "GET / HTTP/1.1\r\nHost: api.test\r\n", 30 * time.Second},
		"kept body": {false, "POST / HTTP/1.1\r\nHost: api.test\r\nContent-Length: 9\r\n\r\npart", 30 * time.Second},
		"idle":      {false, "GET / HTTP/1.1\r\nHost: api.test\r\n\r\n", 5 * time.Minute},
	} {
		synctest.Test(t, func(t *testing.T) {
			proxy := New(t.Context(), nil, nil, nil, &upstream.Dialer{}, nil, 1)
			proxy.server.ErrorLog = log.New(io.Discard, "", 0)
			proxy.server.Handler = http.HandlerFunc(func(w http.ResponseWriter, in *http.Request) {
				if err := (&inspection{Proxy: proxy, w: w, in: in, body: in.Body}).buffer(); err != nil {
					assert.ErrorContains(t, err, "has not arrived within 30s")
					conn, _, _ := http.NewResponseController(w).Hijack()
					_ = conn.Close()
				}
			})
			guest, conn := net.Pipe()
			if c.secure {
				conn = tls.Server(conn, proxy.tls)
			}
			began := time.Now()
			_ = proxy.server.Serve(&singleConnListener{conn: conn, ctx: t.Context()})
			_, _ = io.Copy(guest, strings.NewReader(c.sent))
			_, _ = io.Copy(io.Discard, guest)
			assert.Equal(t, c.most, time.Since(began), name)
		})
	}
}
