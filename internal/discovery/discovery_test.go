package discovery

import (
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/peer"
)

func serve(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	server := grpc.NewServer()
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return listener.Addr().String()
}

func TestAConnectionFollowsItsFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "schedulers")
	conn, err := grpc.NewClient(Scheme+":///", grpc.WithResolvers(Resolver{Entries: []string{"file:" + path}, FollowFiles: true}), grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(t, err)
	defer conn.Close()
	reached := func() string {
		var server peer.Peer
		if _, err := grpc_health_v1.NewHealthClient(conn).Check(t.Context(), nil, grpc.Peer(&server)); err != nil {
			return err.Error()
		}
		return server.Addr.String()
	}
	assert.Contains(t, reached(), path+": no such file")

	for _, address := range []string{serve(t), serve(t)} {
		require.NoError(t, os.WriteFile(path, []byte("\n"+address+"\n"), 0o600))
		require.Eventually(t, func() bool { return reached() == address }, time.Minute, 20*time.Millisecond)
	}
	require.NoError(t, os.WriteFile(path, nil, 0o600))
	assert.Never(t, func() bool { return strings.Contains(reached(), "rpc error") }, rereadEvery*3/2, 100*time.Millisecond)
}

func TestInvalidFileErrors(t *testing.T) {
	path := filepath.Join(t.TempDir(), "schedulers")
	for text, want := range map[string]string{
		" \n":                               "names no scheduler",
		"a:1 secret":                        "word 2 of",
		strings.Repeat("a:1 ", maxFileSize): "over 65536 bytes",
	} {
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		_, err := readFile(path)
		assert.ErrorContains(t, err, want)
	}
}
