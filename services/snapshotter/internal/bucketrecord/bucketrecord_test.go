package bucketrecord

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/pluginhost"
	"github.com/coppice/coppice/internal/testbed"
	"github.com/coppice/coppice/plugins/storage"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
)

type plaintextKeys struct{ credentialsv1.KeyServiceClient }

func (plaintextKeys) WrapKey(_ context.Context, req *credentialsv1.WrapKeyRequest, _ ...grpc.CallOption) (*credentialsv1.WrapKeyResponse, error) {
	return &credentialsv1.WrapKeyResponse{WrappedKey: req.GetKey()}, nil
}

func (plaintextKeys) UnwrapKey(_ context.Context, req *credentialsv1.UnwrapKeyRequest, _ ...grpc.CallOption) (*credentialsv1.UnwrapKeyResponse, error) {
	return &credentialsv1.UnwrapKeyResponse{Key: req.GetWrappedKey()}, nil
}

func newServer(t *testing.T) (Server, *snapshotterv1.SessionRef) {
	plugin, err := pluginhost.Start(pluginhost.Spec{Contract: storage.Contract, Path: testbed.Bin(t, "coppice-storage-local"), StateDir: t.TempDir()})
	require.NoError(t, err)
	t.Cleanup(plugin.Close)
	objects := bucket.New(plugin)
	return Server{Objects: objects, Keyring: seal.NewKeyring(objects, plaintextKeys{})}, &snapshotterv1.SessionRef{Organisation: "acme", SessionId: ids.Session.New()}
}

func TestLateWriteReplacesNeitherANewerRecordNorATombstone(t *testing.T) {
	s, session := newServer(t)
	ctx, key := t.Context(), bucket.OwnerOf("acme").Session(session.GetSessionId())
	put := func(serial uint64, data string) string {
		_, err := s.PutRecord(ctx, &snapshotterv1.PutRecordRequest{Session: session, Serial: serial, Data: []byte(data)})
		require.NoError(t, err)
		entry, err := s.read(ctx, key, seal.Keys{})
		require.NoError(t, err)
		return string(entry.GetData())
	}
	kept := func(sweepBefore time.Duration) bool {
		require.NoError(t, s.sweep(ctx, time.Now().Add(sweepBefore)))
		_, err := s.Objects.Version(ctx, key)
		return err == nil
	}
	assert.Equal(t, "two", put(2, "two"))
	assert.Equal(t, "two", put(1, "one"))
	assert.Equal(t, "three", put(3, "three"))
	assert.True(t, kept(time.Hour))

	_, err := s.DeleteRecord(ctx, &snapshotterv1.DeleteRecordRequest{Session: session})
	require.NoError(t, err)
	assert.Empty(t, put(4, "four"))
	assert.True(t, kept(-time.Hour))
	assert.False(t, kept(time.Hour))
}

func TestGenerationIsGrantedOnce(t *testing.T) {
	s, session := newServer(t)
	rival := func(generation uint64, claimant string) string {
		answer, err := s.ClaimGeneration(t.Context(), &snapshotterv1.ClaimGenerationRequest{Session: session, Claim: &snapshotterv1.Claim{Generation: generation, Claimant: claimant}})
		assert.NoError(t, err)
		return answer.GetRival().GetClaimant()
	}
	answers := make(chan string)
	for _, claimant := range []string{"a", "b"} {
		go func() { answers <- rival(2, claimant) }()
	}
	winner := <-answers + <-answers
	require.Len(t, winner, 1)
	assert.Empty(t, rival(2, winner), "a repeat")
	assert.Equal(t, winner, rival(1, "c"))
	assert.Empty(t, rival(3, "c"))
}
