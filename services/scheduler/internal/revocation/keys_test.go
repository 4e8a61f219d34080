package revocation

import (
	"context"
	"errors"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/testbed"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	"github.com/coppice/coppice/services/scheduler/internal/background"
)

// fakeService knows one key, which belongs to acme.
type fakeService struct {
	credentialsv1.UnimplementedOwnKeyServiceServer
	state  atomic.Pointer[credentialsv1.OwnKeyState]
	result atomic.Pointer[credentialsv1.CleanupResult]
	stop   func()
}

func (*fakeService) ListOwnKeys(context.Context, *credentialsv1.ListOwnKeysRequest) (*credentialsv1.ListOwnKeysResponse, error) {
	return &credentialsv1.ListOwnKeysResponse{Organisations: []string{"acme"}}, nil
}

func (f *fakeService) GetOwnKey(context.Context, *credentialsv1.GetOwnKeyRequest) (*credentialsv1.GetOwnKeyResponse, error) {
	return &credentialsv1.GetOwnKeyResponse{State: f.state.Load()}, nil
}

func (f *fakeService) LockForCleanup(stream grpc.BidiStreamingServer[credentialsv1.LockForCleanupRequest, credentialsv1.LockForCleanupResponse]) error {
	if _, err := stream.Recv(); err != nil {
		return err
	}
	err := stream.Send(&credentialsv1.LockForCleanupResponse{State: f.state.Load()})
	second, _ := stream.Recv()
	f.result.Store(second.GetResult())
	return err
}

func revokedKey(t *testing.T) (*Keys, *fakeService) {
	address, server := "unix:"+filepath.Join(testbed.Dir(t), "rpc.sock"), rpc.NewServer()
	service := &fakeService{stop: server.Stop}
	service.state.Store(&credentialsv1.OwnKeyState{Refusal: "the key is revoked"})
	credentialsv1.RegisterOwnKeyServiceServer(server, service)
	listener, err := rpc.Listen(address)
	require.NoError(t, err)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	conn, err := rpc.Dial(address)
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	keys := &Keys{Service: credentialsv1.NewOwnKeyServiceClient(conn), Jobs: background.New(t.Context())}
	require.NoError(t, keys.ReadAll(t.Context()))
	return keys, service
}

func TestAKeyStaysRevokedWhileTheCredentialsServiceIsDown(t *testing.T) {
	keys, service := revokedKey(t)
	service.stop()
	assert.Equal(t, codes.FailedPrecondition, status.Code(keys.CheckRevoked("acme")))
	assert.NoError(t, keys.CheckRevoked("other"))
}

func TestTheEndOfARevocationIsSeenByTheNextCheck(t *testing.T) {
	keys, service := revokedKey(t)
	require.ErrorContains(t, keys.CheckRevoked("acme"), "the key is revoked")
	service.state.Store(&credentialsv1.OwnKeyState{})
	require.NoError(t, keys.CheckRevoked("acme"))
}

func TestAPartialCleanupIsReported(t *testing.T) {
	keys, service := revokedKey(t)
	failure := errors.New("node b did not answer")
	require.Equal(t, failure, keys.withLock(t.Context(), "acme", func(context.Context, *credentialsv1.OwnKeyState) (*credentialsv1.CleanupResult, error) {
		return &credentialsv1.CleanupResult{ClearedNodes: []string{"a"}}, failure
	}))
	require.Equal(t, []string{"a"}, service.result.Load().GetClearedNodes())
}

func TestACleanupIsCancelledWhenItsLockIsLost(t *testing.T) {
	keys, service := revokedKey(t)
	err := keys.withLock(t.Context(), "acme", func(ctx context.Context, _ *credentialsv1.OwnKeyState) (*credentialsv1.CleanupResult, error) {
		service.stop()
		<-ctx.Done()
		return nil, nil
	})
	require.Equal(t, codes.Unavailable, status.Code(err))
}
