package garbage

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/pluginhost"
	"github.com/coppice/coppice/internal/testbed"
	"github.com/coppice/coppice/plugins/storage"
	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
)

// fixture runs the steps of the protocol in a chosen order, on a real bucket.
type fixture struct {
	*Collector
	t   *testing.T
	dir string
}

const acme = bucket.Owner("org-acme")

func newFixture(t *testing.T) fixture {
	dir := t.TempDir()
	plugin, err := pluginhost.Start(pluginhost.Spec{Contract: storage.Contract, Path: testbed.Bin(t, "coppice-storage-local"), StateDir: dir})
	require.NoError(t, err)
	t.Cleanup(plugin.Close)
	return fixture{NewCollector(bucket.New(plugin)), t, dir}
}

func (f fixture) put(key string, data []byte) {
	_, err := f.objects.Put(f.t.Context(), key, data)
	require.NoError(f.t, err)
}

func (f fixture) newPack(owner bucket.Owner) bucket.Pack {
	pack := owner.NewPack()
	f.put(pack.Data(), nil)
	return pack
}

func (f fixture) putManifest(pack bucket.Pack) {
	object, err := seal.Encode(acme.Manifest("image"), &storedv1.PackList{Packs: []string{string(pack)}})
	require.NoError(f.t, err)
	f.put(acme.Manifest("image"), object)
}

func (f fixture) lease() *Lease {
	lease, err := TakeLease(f.t.Context(), f.objects, acme.Manifest("image"))
	require.NoError(f.t, err)
	f.t.Cleanup(lease.Release)
	return lease
}

func (f fixture) path(pack bucket.Pack) string { return filepath.Join(f.dir, pack.Data()) }

func TestRunningUploadKeepsCondemnedPack(t *testing.T) {
	f := newFixture(t)
	saved, unneeded := f.newPack(acme), f.newPack(acme)
	early := f.lease()
	require.NoError(t, f.writeState(t.Context(), "", []string{string(saved), string(unneeded)}, false))
	late := f.lease()
	require.False(t, early.Condemned(saved))
	require.True(t, late.Condemned(saved))
	late.Release()

	done := make(chan error, 1)
	go func() { done <- f.Collect(t.Context()) }()
	require.Never(t, func() bool { return len(done) > 0 }, 200*time.Millisecond, 10*time.Millisecond)
	f.putManifest(saved)
	require.NoError(t, early.Check(t.Context()))
	early.Release()
	require.NoError(t, <-done)
	require.FileExists(t, f.path(saved))
	require.NoFileExists(t, f.path(unneeded))
	require.False(t, f.lease().Condemned(saved))
}

func TestAStalledUploadIsFenced(t *testing.T) {
	f := newFixture(t)
	lease, pack := f.lease(), f.newPack(acme)
	require.NoError(t, lease.renew(t.Context(), &storedv1.Lease{Renewals: 1}))
	require.NoError(t, os.Chtimes(filepath.Join(f.dir, lease.key), time.Time{}, time.Now().Add(-2*leaseTTL)))
	require.NoError(t, f.Collect(t.Context()))
	require.NoFileExists(t, f.path(pack))
	require.Error(t, lease.renew(t.Context(), &storedv1.Lease{Renewals: 2}))
	require.Equal(t, codes.Unavailable, status.Code(lease.Check(t.Context())))
}

func TestAStalledCollectorIsFenced(t *testing.T) {
	f := newFixture(t)
	pack := f.newPack(acme)
	require.NoError(t, f.writeState(t.Context(), "", []string{string(pack)}, false))
	state, version, err := readState(t.Context(), f.objects)
	require.NoError(t, err)

	f.putManifest(pack)
	require.NoError(t, f.Collect(t.Context()))
	require.NoError(t, f.objects.Delete(t.Context(), acme.Manifest("image")))
	require.ErrorIs(t, f.confirm(t.Context(), state, version), bucket.ErrConflict)
	require.False(t, f.lease().Condemned(pack))
	require.FileExists(t, f.path(pack))
}

func TestDamageDeletesNothingThatMayBeNeeded(t *testing.T) {
	f := newFixture(t)
	own, template, foreign := f.newPack(acme), f.newPack(bucket.Operator), f.newPack("org-other")
	f.put(acme.Manifest("image"), []byte("damaged"))
	f.put(bucket.Collection, []byte("damaged"))
	lease := f.lease()
	require.True(t, lease.Condemned(own))
	lease.Release()

	require.NoError(t, f.Collect(t.Context()))
	require.FileExists(t, f.path(own))
	require.FileExists(t, f.path(template))
	require.NoFileExists(t, f.path(foreign))
}
