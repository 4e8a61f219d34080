package images

import (
	"context"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/testbed"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/node/internal/volume"
)

// slowStorage holds each fetch between began and mayEnd.
type slowStorage struct {
	snapshotterv1.SnapshotterServiceClient
	began, mayEnd chan struct{}
}

func (s slowStorage) Fetch(context.Context, *snapshotterv1.FetchRequest, ...grpc.CallOption) (*snapshotterv1.FetchResponse, error) {
	close(s.began)
	<-s.mayEnd
	return &snapshotterv1.FetchResponse{}, nil
}

func (slowStorage) Delete(context.Context, *snapshotterv1.DeleteRequest, ...grpc.CallOption) (*snapshotterv1.DeleteResponse, error) {
	return &snapshotterv1.DeleteResponse{}, nil
}

func TestADeleteThatMeetsAFetchAsksToBeRepeated(t *testing.T) {
	v, err := volume.Open(testbed.Btrfs(t, "256M"), 0)
	require.NoError(t, err)
	storage := slowStorage{began: make(chan struct{}), mayEnd: make(chan struct{})}
	images := &Images{Volume: v, Snapshotter: storage}
	one, all := &nodev1.SnapshotRef{SessionId: "s", SnapshotId: "one"}, &nodev1.SnapshotRef{SessionId: "s"}

	fetched := make(chan error)
	go func() { fetched <- images.fetch(t.Context(), images.snapshot(one), nil, func() {}) }()
	<-storage.began
	early := images.DeleteSnapshots(t.Context(), all)
	close(storage.mayEnd)
	require.NoError(t, <-fetched)
	require.Equal(t, codes.Aborted, status.Code(early))
	require.DirExists(t, string(v.Snapshot("s", "one")))

	require.NoError(t, images.DeleteSnapshots(t.Context(), all))
	_, err = os.Stat(string(v.Snapshot("s", "")))
	require.ErrorIs(t, err, os.ErrNotExist)
}
