package migration

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/pluginhost"
	"github.com/coppice/coppice/internal/testbed"
	"github.com/coppice/coppice/plugins/storage"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/garbage"
)

func newBucket(t *testing.T, objects ...string) *bucket.Bucket {
	plugin, err := pluginhost.Start(pluginhost.Spec{Contract: storage.Contract, Path: testbed.Bin(t, "coppice-storage-local"), StateDir: t.TempDir()})
	require.NoError(t, err)
	t.Cleanup(plugin.Close)
	b := bucket.New(plugin)
	for i := 0; i < len(objects); i += 2 {
		_, err := b.Put(t.Context(), objects[i], []byte(objects[i+1]))
		require.NoError(t, err)
	}
	return b
}

// contents returns keys and their values, alternating.
func contents(t *testing.T, b *bucket.Bucket, prefix string) (all []string) {
	for object, err := range b.List(t.Context(), prefix) {
		require.NoError(t, err)
		data, version, err := b.Get(t.Context(), object.GetKey())
		require.NoError(t, err)
		require.Equal(t, object.GetVersion(), version)
		all = append(all, object.GetKey(), string(data))
	}
	return all
}

func TestTwoBucketsAreUsedAsOne(t *testing.T) {
	b := &Buckets{Previous: newBucket(t, "keys/a", "old", "keys/c", "old", "keys/d", "old"), Current: newBucket(t)}
	both, ctx := b.InUse(), t.Context()
	for _, key := range []string{"keys/b", "keys/c"} {
		_, err := both.Put(ctx, key, []byte("new"))
		require.NoError(t, err)
	}
	assert.Equal(t, []string{"keys/a", "old", "keys/b", "new", "keys/c", "new", "keys/d", "old"}, contents(t, both, "keys/"))

	_, err := both.Swap(ctx, "keys/a", "", nil)
	assert.ErrorIs(t, err, bucket.ErrConflict)
	version, err := both.Version(ctx, "keys/a")
	require.NoError(t, err)
	_, err = both.Swap(ctx, "keys/a", version, []byte("first"))
	require.NoError(t, err)
	_, err = both.Swap(ctx, "keys/a", version, []byte("second"))
	assert.ErrorIs(t, err, bucket.ErrConflict)
	require.NoError(t, both.Delete(ctx, "keys/c"))

	want := []string{"keys/a", "first", "keys/b", "new", "keys/d", "old"}
	assert.Equal(t, want, contents(t, both, "keys/"))
	var progress Progress
	require.NoError(t, b.Migrate(ctx, &progress))
	assert.Equal(t, want, contents(t, b.Current, "keys/"))
	assert.EqualValues(t, 1, progress.Moved.Load())
}

// tamperingBackend changes the data of each Swap.
type tamperingBackend struct {
	bucket.Backend
	tamper func([]byte) []byte
}

func (m tamperingBackend) Swap(ctx context.Context, key, version string, data []byte) (string, error) {
	if key != bucket.Identity {
		data = m.tamper(data)
	}
	return m.Backend.Swap(ctx, key, version, data)
}

func TestACopyThatDiffersIsRemovedAndMadeAgain(t *testing.T) {
	current := newBucket(t)
	b := &Buckets{Previous: newBucket(t, "packs/o/p.pack", "right"), Current: &bucket.Bucket{Backend: tamperingBackend{current, func([]byte) []byte { return []byte("wrong") }}}}
	require.ErrorContains(t, b.Migrate(t.Context(), &Progress{}), "differed when it was read back")
	assert.Empty(t, contents(t, current, bucket.Packs))

	// This is what a run leaves if it is interrupted before it verifies the copy.
	_, err := current.Put(t.Context(), "packs/o/p.pack", []byte("wrong"))
	require.NoError(t, err)
	b.Current = current
	require.NoError(t, b.Migrate(t.Context(), &Progress{}))
	assert.Equal(t, []string{"packs/o/p.pack", "right"}, contents(t, current, bucket.Packs))
}

func TestObjectDeletedDuringItsCopyStaysDeleted(t *testing.T) {
	b := &Buckets{Previous: newBucket(t, "images/o/i.manifest", "x")}
	b.Current = &bucket.Bucket{Backend: tamperingBackend{newBucket(t), func(data []byte) []byte {
		assert.NoError(t, b.InUse().Delete(t.Context(), "images/o/i.manifest"))
		return data
	}}}
	require.NoError(t, b.Migrate(t.Context(), &Progress{}))
	assert.Empty(t, contents(t, b.InUse(), bucket.Images))
}

func TestAHostThatKnowsOnlyThePreviousBucketCollectsNothing(t *testing.T) {
	b := &Buckets{Previous: newBucket(t, "packs/o/p.pack", "x"), Current: newBucket(t)}
	_, err := b.InUse().Put(t.Context(), "leases/l", nil)
	require.NoError(t, err)
	require.NoError(t, garbage.NewCollector(b.Previous).Collect(t.Context()))
	assert.NotEmpty(t, contents(t, b.Previous, bucket.Packs))
}

func TestSettingsThatWouldLoseDataAreRefused(t *testing.T) {
	old, fresh, ctx := newBucket(t, "keys/a", "old"), newBucket(t), t.Context()
	assert.ErrorContains(t, (&Buckets{Previous: old, Current: old}).Check(ctx), "the same bucket")
	assert.ErrorContains(t, (&Buckets{Previous: old, Current: newBucket(t, "keys/a", "other")}).Check(ctx), "used before")

	require.NoError(t, (&Buckets{Previous: old, Current: fresh}).Check(ctx))
	assert.ErrorContains(t, (&Buckets{Current: fresh}).Check(ctx), "migration is unfinished")
	require.NoError(t, (&Buckets{Previous: old, Current: fresh}).Migrate(ctx, &Progress{}))
	require.NoError(t, (&Buckets{Previous: old, Current: fresh}).Check(ctx))
	assert.NoError(t, (&Buckets{Current: fresh}).Check(ctx))
}
