package initrd

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

// No module is loaded twice, however often it is asked for or needed.
func FuzzModules(f *testing.F) {
	f.Add("a/vsock-x.ko.xz: a/b.ko a/c.ko\na/b.ko: a/c.ko\n", "a/ext4.ko\n", "vsock_x", "b")
	f.Add(":\n", "a/ext4.ko", "ext4", "ext4")
	dir := f.TempDir()
	f.Fuzz(func(t *testing.T, dependencies, builtIn, first, second string) {
		require.NoError(t, os.WriteFile(filepath.Join(dir, "modules.dep"), []byte(dependencies), 0o600))
		require.NoError(t, os.WriteFile(filepath.Join(dir, "modules.builtin"), []byte(builtIn), 0o600))
		both, err := Modules(dir, first, second, first)
		if err != nil {
			return
		}
		require.Len(t, slices.Compact(slices.Sorted(slices.Values(both))), len(both))
		alone, err := Modules(dir, first)
		require.NoError(t, err)
		require.True(t, slices.Equal(alone, both[:len(alone)]))
	})
}
