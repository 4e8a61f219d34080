package main

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/http2"
)

// header is a first line and a header, of so many bytes in all.
func header(start string, size int) string {
	return start + "\r\nX: " + strings.Repeat("x", size-len(start)-len("\r\nX: \r\n\r\n")) + "\r\n\r\n"
}

func TestTheLimitsOfHTTP(t *testing.T) {
	t.Parallel()
	s := newStack(t)
	s.mux.HandleFunc("/header/{size}", func(out http.ResponseWriter, r *http.Request) {
		size, _ := strconv.Atoi(r.PathValue("size"))
		conn, _, _ := http.NewResponseController(out).Hijack()
		defer conn.Close()
		_, _ = io.WriteString(conn, header("HTTP/1.0 200 OK", size))
	})
	g := s.newGuest(allow(&rule{Host: "api.test"}))
	exchange := func(requestSize, responseSize int) int {
		conn := g.connect("api.test:80")
		// A refusal may come before all is written.
		_, _ = io.WriteString(conn, header(fmt.Sprintf("GET /header/%d HTTP/1.1\r\nHost: api.test", responseSize), requestSize))
		response, err := http.ReadResponse(bufio.NewReader(conn), nil)
		require.NoError(t, err)
		defer response.Body.Close()
		return response.StatusCode
	}
	assert.Equal(t, http.StatusOK, exchange(64*units.KiB, 256*units.KiB))
	assert.Equal(t, http.StatusRequestHeaderFieldsTooLarge, exchange(72*units.KiB+1, 100))
	assert.Equal(t, http.StatusBadGateway, exchange(100, 256*units.KiB+1))

	conn := g.connect("api.test:80")
	_, err := io.WriteString(conn, http2.ClientPreface)
	require.NoError(t, err)
	frame, err := http2.NewFramer(conn, conn).ReadFrame()
	require.NoError(t, err)
	streams, _ := frame.(*http2.SettingsFrame).Value(http2.SettingMaxConcurrentStreams)
	assert.EqualValues(t, 250, streams)
}
