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

// scene plays the steps of the protocol in a chosen order, on a real bucket.
type scene struct {
	*Collector
	t   *testing.T
	dir string
}

const acme = bucket.Owner("org-acme")

func newScene(t *testing.T) scene {
	dir := t.TempDir()
	plugin, err := pluginhost.Start(pluginhost.Spec{Contract: storage.Contract, Path: testbed.Bin(t, "coppice-storage-local"), StateDir: dir})
	require.NoError(t, err)
	t.Cleanup(plugin.Close)
	return scene{NewCollector(bucket.New(plugin)), t, dir}
}

func (s scene) put(key string, data []byte) {
	_, err := s.objects.Put(s.t.Context(), key, data)
	require.NoError(s.t, err)
}

func (s scene) newPack(owner bucket.Owner) bucket.Pack {
	pack := owner.NewPack()
	s.put(pack.Data(), nil)
	return pack
}

func (s scene) putManifest(pack bucket.Pack) {
	object, err := seal.Encode(acme.Manifest("image"), &storedv1.PackList{Packs: []string{string(pack)}})
	require.NoError(s.t, err)
	s.put(acme.Manifest("image"), object)
}

func (s scene) lease() *Lease {
	lease, err := TakeLease(s.t.Context(), s.objects, acme.Manifest("image"))
	require.NoError(s.t, err)
	s.t.Cleanup(lease.Release)
	return lease
}

func (s scene) path(pack bucket.Pack) string { return filepath.Join(s.dir, pack.Data()) }

func TestAnUploadUnderWaySavesACondemnedPack(t *testing.T) {
	s := newScene(t)
	saved, unneeded := s.newPack(acme), s.newPack(acme)
	early := s.lease()
	require.NoError(t, s.advance(t.Context(), "", []string{string(saved), string(unneeded)}, false))
	late := s.lease()
	require.False(t, early.Condemned(saved))
	require.True(t, late.Condemned(saved))
	late.Release()

	done := make(chan error, 1)
	go func() { done <- s.Collect(t.Context()) }()
	require.Never(t, func() bool { return len(done) > 0 }, 200*time.Millisecond, 10*time.Millisecond)
	s.putManifest(saved)
	require.NoError(t, early.Check(t.Context()))
	early.Release()
	require.NoError(t, <-done)
	require.FileExists(t, s.path(saved))
	require.NoFileExists(t, s.path(unneeded))
	require.False(t, s.lease().Condemned(saved))
}

func TestAStalledUploadIsFenced(t *testing.T) {
	s := newScene(t)
	lease, pack := s.lease(), s.newPack(acme)
	require.NoError(t, lease.renew(t.Context(), &storedv1.Lease{Renewals: 1}))
	require.NoError(t, os.Chtimes(filepath.Join(s.dir, lease.key), time.Time{}, time.Now().Add(-2*leaseTerm)))
	require.NoError(t, s.Collect(t.Context()))
	require.NoFileExists(t, s.path(pack))
	require.Error(t, lease.renew(t.Context(), &storedv1.Lease{Renewals: 2}))
	require.Equal(t, codes.Unavailable, status.Code(lease.Check(t.Context())))
}

func TestAStalledCollectorIsFenced(t *testing.T) {
	s := newScene(t)
	pack := s.newPack(acme)
	require.NoError(t, s.advance(t.Context(), "", []string{string(pack)}, false))
	state, version, err := readCollection(t.Context(), s.objects)
	require.NoError(t, err)

	s.putManifest(pack)
	require.NoError(t, s.Collect(t.Context()))
	require.NoError(t, s.objects.Delete(t.Context(), acme.Manifest("image")))
	require.ErrorIs(t, s.judge(t.Context(), state, version), bucket.ErrConflict)
	require.False(t, s.lease().Condemned(pack))
	require.FileExists(t, s.path(pack))
}

func TestDamageDeletesNothingThatMayBeNeeded(t *testing.T) {
	s := newScene(t)
	own, template, foreign := s.newPack(acme), s.newPack(bucket.Operator), s.newPack("org-other")
	s.put(acme.Manifest("image"), []byte("damaged"))
	s.put(bucket.Collection, []byte("damaged"))
	lease := s.lease()
	require.True(t, lease.Condemned(own))
	lease.Release()

	require.NoError(t, s.Collect(t.Context()))
	require.FileExists(t, s.path(own))
	require.FileExists(t, s.path(template))
	require.NoFileExists(t, s.path(foreign))
}
