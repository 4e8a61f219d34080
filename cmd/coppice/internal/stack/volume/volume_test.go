package volume

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/internal/testbed"
)

func mounted(t *testing.T, dataDir string) Volume {
	v := Volume{DataDir: dataDir, Mountpoint: filepath.Join(t.TempDir(), "with space")}
	t.Cleanup(func() { require.NoError(t, v.Release()) })
	require.NoError(t, v.Mount(MinSize))
	return v
}

func capacity(t *testing.T, v Volume) int64 {
	var stat unix.Statfs_t
	require.NoError(t, unix.Statfs(v.Mountpoint, &stat))
	require.EqualValues(t, unix.BTRFS_SUPER_MAGIC, stat.Type)
	return int64(stat.Blocks) * stat.Bsize
}

func TestAFileKeepsItsDataAndGrows(t *testing.T) {
	v := mounted(t, t.TempDir())
	kept := filepath.Join(v.Mountpoint, "kept")
	require.NoError(t, os.WriteFile(kept, nil, 0o600))
	require.NoError(t, v.Mount(0), "mounting twice")
	require.EqualValues(t, MinSize, capacity(t, v))

	require.NoError(t, v.Release())
	require.NoDirExists(t, v.Mountpoint)

	require.NoError(t, v.Mount(2*MinSize))
	require.FileExists(t, kept)
	require.EqualValues(t, 2*MinSize, capacity(t, v))
}

func TestFreedSpaceGoesBackToTheHost(t *testing.T) {
	const size = 32 << 20
	v := mounted(t, t.TempDir())
	taken := func() int64 {
		var stat unix.Stat_t
		require.NoError(t, unix.Stat(v.file(), &stat))
		return stat.Blocks * 512
	}
	big := filepath.Join(v.Mountpoint, "big")
	require.NoError(t, os.WriteFile(big, make([]byte, size), 0o600))
	testbed.Run(t, "btrfs", "filesystem", "sync", v.Mountpoint)
	full := taken()

	require.NoError(t, os.Remove(big))
	require.NoError(t, v.Release())
	require.Less(t, taken(), full-size/2)
}

func TestDataLeavesRoomForMetadata(t *testing.T) {
	v := mounted(t, t.TempDir())
	filler, err := os.Create(filepath.Join(v.Mountpoint, "filler"))
	require.NoError(t, err)
	defer filler.Close()
	const step = 64 << 20
	for size := int64(0); unix.Fallocate(int(filler.Fd()), 0, size, step) == nil; size += step {
		testbed.Run(t, "btrfs", "filesystem", "sync", v.Mountpoint) // as a node under pressure does
	}
	// A link is metadata alone.
	for i := range 10_000 {
		require.NoError(t, os.Symlink(strings.Repeat("x", 2000), filepath.Join(v.Mountpoint, strconv.Itoa(i))))
	}
}

func TestADataDirectoryOnBtrfsNeedsNoFile(t *testing.T) {
	v := mounted(t, testbed.Btrfs(t, "1G"))
	require.NoError(t, os.WriteFile(filepath.Join(v.Mountpoint, "kept"), nil, 0o600))
	require.NoError(t, v.Release())
	require.NoFileExists(t, v.file())
	require.FileExists(t, filepath.Join(v.dir(), "kept"))
}
