package relay

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"testing"

	"github.com/stretchr/testify/require"
)

var errOther = errors.New("another name")

func hello(name string) []byte {
	client, server := net.Pipe()
	defer server.Close()
	go func() { _ = tls.Client(client, &tls.Config{ServerName: name}).Handshake() }()
	record := make([]byte, maxHelloSize)
	n, _ := server.Read(record)
	return record[:n]
}

func readChecked(stream []byte) ([]byte, error) {
	return io.ReadAll(CheckServerName(bytes.NewReader(stream), func(name string) error {
		if name != "api.test" {
			return errOther
		}
		return nil
	}))
}

func TestCheckServerName(t *testing.T) {
	_, err := readChecked(hello("api.test"))
	require.NoError(t, err)
	_, err = readChecked(hello("other.test"))
	require.ErrorIs(t, err, errOther)
	_, err = readChecked(hello("api.test")[:50])
	require.ErrorIs(t, err, ErrBadHello)
}

// A stream passes whole or not at all.
func FuzzCheckServerName(f *testing.F) {
	for _, seed := range [][]byte{append(hello("api.test"), "more"...), hello("other.test"), []byte("SSH-2.0"), {22}} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, stream []byte) {
		passed, err := readChecked(stream)
		if err != nil {
			require.Empty(t, passed)
			require.Equal(t, []byte{22, 3}, stream[:2])
		} else {
			require.Equal(t, string(stream), string(passed))
		}
	})
}
