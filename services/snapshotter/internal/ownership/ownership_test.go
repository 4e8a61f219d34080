package ownership

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/pluginhost"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/testbed"
	"github.com/coppice/coppice/plugins/storage"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/migration"
)

func newBucket(t *testing.T) *bucket.Bucket {
	plugin, err := pluginhost.Start(pluginhost.Spec{Contract: storage.Contract, Path: testbed.Bin(t, "coppice-storage-local"), StateDir: t.TempDir()})
	require.NoError(t, err)
	t.Cleanup(plugin.Close)
	return bucket.New(plugin)
}

func newServer(t *testing.T) Server {
	return Server{Buckets: &migration.Buckets{Current: newBucket(t)}}
}

func TestABucketOfAnEarlierReleaseGoesToItsOwnControlPlane(t *testing.T) {
	t.Parallel()
	s := newServer(t)
	_, err := s.Buckets.Current.Put(t.Context(), bucket.OwnerOf("acme").Session("one"), nil)
	require.NoError(t, err)
	assert.ErrorIs(t, s.checkOwner(t.Context(), rpc.FreshControlPlanePrefix+"installation"), errNotOwner)
	assert.NoError(t, s.checkOwner(t.Context(), "upgraded"))
	assert.ErrorIs(t, s.checkOwner(t.Context(), "restored"), errNotOwner)
}

func TestAnOwnerThatAnswersKeepsTheBucket(t *testing.T) {
	t.Parallel()
	s := newServer(t)
	require.NoError(t, s.checkOwner(t.Context(), "first"))
	result := make(chan error, 1)
	go func() { result <- s.takeOver(t.Context(), "second") }()
	require.Eventually(t, func() bool { return assert.NoError(t, s.checkOwner(t.Context(), "first")) && len(result) > 0 }, time.Minute, 50*time.Millisecond)
	assert.ErrorIs(t, <-result, errOwnerRunning)
	assert.ErrorIs(t, s.checkOwner(t.Context(), "second"), errNotOwner)
}

func TestADamagedRecordIsReplacedByATakeover(t *testing.T) {
	t.Parallel()
	s := newServer(t)
	_, err := s.Buckets.Current.Put(t.Context(), bucket.Ownership, []byte("damaged"))
	require.NoError(t, err)
	assert.Error(t, s.checkOwner(t.Context(), "first"))
	require.NoError(t, s.takeOver(t.Context(), "first"))
	assert.NoError(t, s.checkOwner(t.Context(), "first"))
}

func TestTheOwnerMovesWithTheStorage(t *testing.T) {
	t.Parallel()
	old := newServer(t)
	require.NoError(t, old.checkOwner(t.Context(), "first"))
	moving := newServer(t)
	moving.Buckets.Previous = old.Buckets.Current
	assert.ErrorIs(t, moving.checkOwner(t.Context(), "second"), errNotOwner)
	require.NoError(t, moving.Buckets.Migrate(t.Context(), &migration.Progress{}))

	moved := Server{Buckets: &migration.Buckets{Current: moving.Buckets.Current}}
	assert.ErrorIs(t, moved.checkOwner(t.Context(), "second"), errNotOwner)
	assert.NoError(t, moved.checkOwner(t.Context(), "first"))
}
