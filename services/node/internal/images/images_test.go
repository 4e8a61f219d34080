package images

import (
	"context"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/node/internal/fake"
)

// slowStorage closes began when a fetch starts, and blocks the fetch until proceed is closed.
type slowStorage struct {
	snapshotterv1.SnapshotterServiceClient
	began, proceed chan struct{}
}

func (s slowStorage) Fetch(context.Context, *snapshotterv1.FetchRequest, ...grpc.CallOption) (*snapshotterv1.FetchResponse, error) {
	close(s.began)
	<-s.proceed
	return &snapshotterv1.FetchResponse{}, nil
}

func (slowStorage) Delete(context.Context, *snapshotterv1.DeleteRequest, ...grpc.CallOption) (*snapshotterv1.DeleteResponse, error) {
	return &snapshotterv1.DeleteResponse{}, nil
}

func TestDeleteDuringFetchIsAborted(t *testing.T) {
	v := fake.NewMachine(t).NewHost().Volume
	storage := slowStorage{began: make(chan struct{}), proceed: make(chan struct{})}
	images := &Images{Volume: v, Snapshotter: storage}
	one, all := &nodev1.SnapshotRef{SessionId: "s", SnapshotId: "one"}, &nodev1.SnapshotRef{SessionId: "s"}

	fetched := make(chan error)
	go func() { fetched <- images.fetch(t.Context(), images.snapshot(one), nil, func() {}) }()
	<-storage.began
	early := images.DeleteSnapshots(t.Context(), all)
	close(storage.proceed)
	require.NoError(t, <-fetched)
	require.Equal(t, codes.Aborted, status.Code(early))
	require.DirExists(t, string(v.Snapshot("s", "one")))

	require.NoError(t, images.DeleteSnapshots(t.Context(), all))
	_, err := os.Stat(string(v.Snapshot("s", "")))
	require.ErrorIs(t, err, os.ErrNotExist)
}
