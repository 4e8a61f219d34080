//go:build long

package fleet

import (
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/testbed"
)

const notOurs = "belongs to another control plane"

func TestOneControlPlaneAtATimeUsesABucket(t *testing.T) {
	bucket, file, redis := newBucket(t), filepath.Join(t.TempDir(), "backup"), testbed.StartRedis(t)
	first := machine(t, withRedis(map[string]any{"snapshotter.storage": bucket}, redis.Settings()))
	u := up(t, first)
	kept := u.create()
	require.NoError(t, kept.suspend())
	u.coppice("backup", "create", "--no-encryption", file)

	t.Log("a restored backup is refused while the original runs")
	second := machine(t, map[string]any{"snapshotter.storage": bucket})
	require.ErrorContains(t, second.UpBy("backup", "restore", file), "is still running")
	kept.requireIntact()
	require.NoError(t, kept.suspend())

	t.Log("it takes over once the original is down, which is then locked out")
	require.NoError(t, first.Down())
	require.NoError(t, second.UpBy("backup", "restore", file))
	kept.user = newUser(t, second, second.Client)
	kept.requireIntact()
	require.NoError(t, kept.suspend())
	stored := objects(t, bucket, "images/org-default/")

	u = up(t, first)
	assert.Contains(t, u.refused("create"), notOurs)
	assert.Contains(t, u.refused("restore", kept.id), notOurs)
	u.remove(kept.id)
	assert.Contains(t, u.refused("storage", "recover"), "is still running")
	assert.Equal(t, stored, objects(t, bucket, "images/org-default/"))

	t.Log("after its Redis is lost, it gets the sessions back from the bucket")
	require.NoError(t, first.Signal(u.ctx, "supervisor", syscall.SIGKILL))
	require.NoError(t, second.Down())
	withRedis(first.Settings, testbed.StartRedis(t).Settings())
	kept.user = up(t, first)
	assert.Contains(t, kept.coppice("storage", "recover"), "recovered 1 sessions")
	kept.requireIntact()
	require.NoError(t, kept.suspend())
}

func TestANewInstallationIsRefusedABucketInUse(t *testing.T) {
	bucket := newBucket(t)
	first, second := machine(t, map[string]any{"snapshotter.storage": bucket}), machine(t, map[string]any{"snapshotter.storage": bucket})
	kept := up(t, first).create()
	require.NoError(t, first.Down())

	intruder := up(t, second)
	assert.Contains(t, intruder.refused("create"), notOurs)
	assert.Contains(t, intruder.refused("storage", "recover"), "vault")
	kept.user = up(t, first)
	kept.requireIntact()
}
