package main

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/sandboxnet"
	"github.com/coppice/coppice/internal/uptime"
)

func TestEgressEndsWithALeaseThatTheNodeDoesNotRenew(t *testing.T) {
	t.Parallel()
	s := newStack(t)
	s.mux.HandleFunc("/leased", func(http.ResponseWriter, *http.Request) {})
	g := s.newGuest(allow(&rule{Host: "api.test"}))
	const first, second = 3 * time.Second, 6 * time.Second
	began := uptime.Now()
	g.leaseEnd = began + first
	g.attach()
	require.NoError(t, sandboxnet.RenewLease(g.node, began+second))

	conn := g.connect("api.test:80")
	_, err := io.WriteString(conn, "GET /leased HTTP/1.1\r\nHost: api.test\r\n\r\n")
	require.NoError(t, err)
	replies := bufio.NewReader(conn)
	response, err := http.ReadResponse(replies, nil)
	require.NoError(t, err)
	require.NoError(t, response.Body.Close())
	require.Equal(t, http.StatusOK, response.StatusCode)

	// The node's connection stays open, as when its service hangs.
	_, err = replies.ReadByte()
	require.True(t, errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET), err)
	assert.GreaterOrEqual(t, uptime.Now(), began+second, "the renewal was ignored")
	_, _ = io.Copy(io.Discard, g.node)

	// A handover that was held up until after the lease's end attaches nothing.
	late, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: g.path("wire.sock")})
	require.NoError(t, err)
	defer late.Close()
	require.NoError(t, g.sockets.Send(late, "late", g.rules, began+second))
	_, err = late.Read(make([]byte, 1))
	assert.ErrorIs(t, err, io.EOF)

	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	_, err = g.resolver("udp").LookupHost(ctx, "api.test.")
	assert.Error(t, err)
}
