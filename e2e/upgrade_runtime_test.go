//go:build long

package e2e

import (
	"crypto/rand"
	"os"
	"path/filepath"
	"testing"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
)

func TestAnOldBuildIsKeptForAsLongAsItIsNeeded(t *testing.T) {
	dir := installOld(t)
	// The two builds are otherwise almost all the same chunks.
	ballast := make([]byte, 64*units.MiB)
	_, _ = rand.Read(ballast)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "gvisor-bin", "ballast"), ballast, 0o755))
	r := upFrom(t, dir)
	old, s := r.onlyNode().GetRuntimeDigest(), r.create()
	token := s.mark()
	s.suspend()
	stored := func(part string) (bytes int) {
		packs, _ := filepath.Glob(filepath.Join(r.Config.Snapshotter.StateDir, part, "*.pack"))
		for _, pack := range packs {
			if info, err := os.Stat(pack); err == nil {
				bytes += int(info.Size())
			}
		}
		return bytes
	}
	assert.Less(t, stored("storage-local/packs/org-default"), len(ballast)/2, "the session has sent its own copy")

	t.Log("the installed build cannot be banned, and an old one can")
	r.Settings["node.runtimes.banned"] = []string{old}
	require.ErrorContains(t, r.Restart(), "install another")
	installNew(t, dir)
	r.Settings["snapshotter.previous_storage.name"] = "local"
	r.Settings["snapshotter.storage.settings.dir"] = filepath.Join(r.Config.Snapshotter.StateDir, "moved")
	require.NoError(t, r.Restart())
	refused(t, s.tryRestore(), codes.FailedPrecondition, old+".*banned.*--disk-only")

	t.Log("it moves with the storage")
	r.cli("storage", "migrate")
	delete(r.Settings, "node.runtimes.banned")
	delete(r.Settings, "snapshotter.previous_storage.name")
	require.NoError(t, r.Restart())
	require.NoError(t, os.RemoveAll(filepath.Join(r.Config.Snapshotter.StateDir, "storage-local")))

	t.Log("a copy that is not the build is never run")
	require.NoError(t, os.WriteFile(r.Volume("snapshots", s.id, s.get().GetHeadSnapshotId(), "runtime", "runsc"), []byte("#!/bin/sh\n"), 0))
	refused(t, s.tryRestore(), codes.DataLoss, "damaged, and was not run")
	s.dropLocalSnapshots()
	s.requireMark(token)
	s.requireBuild(old, "old")

	t.Log("it goes with the last session")
	needed := stored("moved/packs/operator")
	s.remove()
	r.eventually(func(c *assert.CollectT) {
		assert.NoDirExists(c, r.Volume("runtimes", old))
		assert.Less(c, stored("moved/packs/operator"), needed-len(ballast)/2)
	})
}
