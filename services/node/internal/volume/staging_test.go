package volume

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSweepRemovesOnlyUnusedStagingDirs(t *testing.T) {
	v := &Volume{root: t.TempDir()}
	require.NoError(t, os.Mkdir(v.path("staging"), 0o750))
	var returned string
	require.NoError(t, v.WithStagingDir(func(dir Image) error { returned = string(dir); return nil }))
	require.NoError(t, os.MkdirAll(filepath.Join(returned, "memory"), 0o750))

	require.NoError(t, v.WithStagingDir(func(inUse Image) error {
		require.NoError(t, v.sweepStaging())
		assert.DirExists(t, string(inUse))
		return nil
	}))
	assert.NoDirExists(t, returned)
}
