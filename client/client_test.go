package client_test

import (
	"encoding/pem"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/textfile/textfiletest"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func sentKey(t *testing.T, c *client.Client) string {
	response, err := c.Sessions.GetSession(t.Context(), &coppicev1.GetSessionRequest{})
	require.NoError(t, err)
	return response.GetSession().GetName()
}

func TestFromEnvironment(t *testing.T) {
	_, addr := new(fake).listen(t, "127.0.0.1:0")
	dir := t.TempDir()
	t.Setenv("COPPICE_DATA_DIR", dir)
	for _, name := range []string{"COPPICE_ADDR", "COPPICE_API_KEY", "COPPICE_CA_FILE"} {
		t.Setenv(name, "")
	}
	_, err := client.FromEnvironment()
	assert.ErrorContains(t, err, "sudo coppice up")

	file := filepath.Join(dir, "client.env")
	require.NoError(t, os.WriteFile(file, []byte("COPPICE_API_KEY='secret\n"), 0o600))
	_, err = client.FromEnvironment()
	require.ErrorContains(t, err, "NAME=value")
	assert.NotContains(t, err.Error(), "secret")

	for how, saved := range textfiletest.OnWindows("COPPICE_ADDR=" + addr + "\n\nCOPPICE_API_KEY=stack\n") {
		require.NoError(t, os.WriteFile(file, saved, 0o600))
		config, err := client.StackConfig(dir)
		require.NoError(t, err, how)
		assert.Equal(t, client.Config{Addr: addr, APIKey: "stack"}, config, how)
	}
	for key, want := range map[string]string{"": "Bearer stack", "mine": "Bearer mine", "mine\r": "Bearer mine"} {
		t.Setenv("COPPICE_API_KEY", key)
		c, err := client.FromEnvironment()
		require.NoError(t, err)
		assert.Equal(t, want, sentKey(t, c))
		require.NoError(t, c.Close())
	}

	t.Setenv("COPPICE_API_KEY", "")
	t.Setenv("COPPICE_ADDR", "127.0.0.1:1")
	_, err = client.FromEnvironment()
	assert.ErrorContains(t, err, "no API key", "the stack's key is not for other addresses")
}

func TestBadConfig(t *testing.T) {
	for want, config := range map[string]client.Config{
		"HOST:PORT":        {Addr: "http://localhost", APIKey: testKey},
		"copy it again":    {Addr: "localhost:1", APIKey: "key\n"},
		"PEM certificates": {Addr: "localhost:1", APIKey: testKey, CAFile: os.DevNull},
	} {
		_, err := client.New(config)
		assert.ErrorContains(t, err, want)
	}
}

func TestCAFileTurnsOnTLS(t *testing.T) {
	issuer := httptest.NewTLSServer(nil) // only for its certificate
	issuer.Close()
	ca := filepath.Join(t.TempDir(), "ca.pem")
	certificate := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: issuer.Certificate().Raw})

	_, addr := new(fake).listen(t, "127.0.0.1:0", grpc.Creds(credentials.NewServerTLSFromCert(&issuer.TLS.Certificates[0])))
	for how, saved := range textfiletest.OnWindows(string(certificate)) {
		require.NoError(t, os.WriteFile(ca, saved, 0o600))
		assert.Equal(t, "Bearer key", sentKey(t, connect(t, client.Config{Addr: addr, APIKey: testKey, CAFile: ca})), how)
	}

	_, addr = new(fake).listen(t, "127.0.0.1:0")
	_, err := connect(t, client.Config{Addr: addr, APIKey: testKey, CAFile: ca, RetryFor: -1}).Sessions.GetSession(t.Context(), nil)
	assert.ErrorContains(t, err, "handshake")
}

func TestRetriesKeepTheRequestID(t *testing.T) {
	f := new(fake)
	c := f.client(t)
	request := &coppicev1.CreateSessionRequest{}
	for _, r := range []*coppicev1.CreateSessionRequest{request, request, {RequestId: "mine"}} {
		_, err := c.Sessions.CreateSession(t.Context(), r)
		require.NoError(t, err)
	}
	ids, _, _ := f.seen()
	require.Len(t, ids, 5)
	assert.Equal(t, []string{ids[0], ids[0], ids[2], "mine", "mine"}, ids)
	assert.NotEqual(t, ids[0], ids[2])
	assert.Empty(t, request.GetRequestId())
}

func TestAppendIsNotRetried(t *testing.T) {
	_, err := new(fake).client(t).Processes.WriteInput(t.Context(), &coppicev1.WriteInputRequest{Data: []byte("x")})
	assert.Equal(t, codes.Unavailable, status.Code(err))
}

func TestOutages(t *testing.T) {
	t.Parallel()
	server, addr := new(fake).listen(t, "127.0.0.1:0")
	config := client.Config{Addr: addr, APIKey: testKey}
	reached := connect(t, config)
	sentKey(t, reached)

	brief := connect(t, client.Config{Addr: addr, APIKey: testKey, RetryFor: 50 * time.Millisecond})
	_, err := brief.Sessions.CreateSession(t.Context(), &coppicev1.CreateSessionRequest{Name: "never"})
	assert.EqualError(t, err, errOutage.Error())

	server.Stop()
	waited := make(chan error, 1)
	go func() {
		_, err := reached.Sessions.GetSession(t.Context(), nil)
		waited <- err
	}()
	_, err = connect(t, config).Sessions.GetSession(t.Context(), nil)
	assert.Equal(t, codes.Unavailable, status.Code(err))
	assert.ErrorContains(t, err, "sudo coppice up")

	new(fake).listen(t, addr)
	assert.NoError(t, <-waited)
}

func TestListFollowsPages(t *testing.T) {
	c := new(fake).client(t)
	labels := map[string]string{"k": "v"}
	for _, request := range []*coppicev1.ListSessionsRequest{nil, {Labels: labels}} {
		sessions, err := client.Collect(c.ListSessions(t.Context(), request))
		require.NoError(t, err)
		require.Len(t, sessions, 2)
		assert.Equal(t, request.GetLabels(), sessions[1].GetLabels())
		assert.Empty(t, request.GetPageToken())
	}
}

func TestEventsResume(t *testing.T) {
	var cursors string
	for event, err := range new(fake).client(t).WatchEvents(t.Context(), nil) {
		require.NoError(t, err)
		cursors += event.GetCursor()
	}
	assert.Equal(t, "12345", cursors)
}
