package channel

import (
	"net"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/guestnet"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
)

func TestDropClosesConnectionOfGuestThatDoesNotRead(t *testing.T) {
	path := filepath.Join(t.TempDir(), "s")
	c, err := Listen(path, time.Minute)
	require.NoError(t, err)
	defer c.Close()
	guest, err := net.Dial("unix", path)
	require.NoError(t, err)
	defer guest.Close()

	// The replies to these HTTP/2 frames fill the socket, and then the host stops reading.
	const settings, ping = "\x00\x00\x00\x04\x00\x00\x00\x00\x00", "\x00\x00\x08\x06\x00\x00\x00\x00\x0012345678"
	_, _, err = c.Conn(t.Context())
	require.NoError(t, err)
	require.NoError(t, guest.SetWriteDeadline(time.Now().Add(200*time.Millisecond)))
	_, err = guest.Write([]byte(settings + strings.Repeat(ping, 1_000_000)))
	require.Error(t, err)

	c.Drop()
	require.NoError(t, guest.SetWriteDeadline(time.Now().Add(time.Second)))
	_, err = guest.Write([]byte(ping))
	assert.ErrorIs(t, err, syscall.EPIPE)
}

func TestSanitizeErrorRemovesCodesAndDetails(t *testing.T) {
	for given, want := range map[codes.Code]codes.Code{codes.NotFound: codes.NotFound, codes.Unauthenticated: codes.Unknown, 99: codes.Unknown} {
		forged, err := status.New(given, "why").WithDetails(&errdetails.RetryInfo{})
		require.NoError(t, err)
		assert.Equal(t, status.Error(want, "why").Error(), SanitizeError(forged.Err()).Error())
		assert.Empty(t, status.Convert(SanitizeError(forged.Err())).Details())
	}
	assert.NoError(t, SanitizeError(nil))
}

func TestLargestValidResponseFitsDecodeLimit(t *testing.T) {
	longest := []*guestv1.Connection{{LocalPort: 65535, Remote: "255.255.255.255:65535"}}
	assert.Less(t, proto.Size(&guestv1.BindResponse{Connections: slices.Repeat(longest, guestnet.MaxConnections)}), maxDecoded)
}
