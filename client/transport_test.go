package client

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyLoopbackGoesWithoutTLS(t *testing.T) {
	for addr, want := range map[string]string{
		"127.0.0.1:1": "local", "[::1]:1": "local", "localhost:1": "local",
		"192.0.2.1:1": "tls", "0.0.0.0:1": "tls", "127.0.0.1:1, 192.0.2.1:1": "tls", "127.0.0.1.example:1": "tls",
	} {
		_, loopback, err := resolve(addr)
		require.NoError(t, err)
		transport, err := transportFor("", loopback)
		require.NoError(t, err)
		assert.Equal(t, want, transport.Info().SecurityProtocol, addr)
	}
}
