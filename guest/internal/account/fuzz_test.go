package account

import (
	"math"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// Whatever the files contain, Lookup never returns the id that would leave a thread root.
func FuzzLookup(f *testing.F) {
	const passwd, group = "root:x:0:0::/root:/bin/sh\r\nann:x:1000:1000::/home/ann:\n", "staff:x:50:bob,ann\n"
	for _, spec := range []string{"", "ann", "ann:staff", "7:8", "4294967295", "nobody"} {
		f.Add(passwd, group, spec)
	}
	f.Add("ann:x:-1:1", "", "ann")
	f.Add("ann:x:1:1", "staff:x:4294967295:ann", "ann")
	dir := f.TempDir()
	f.Fuzz(func(t *testing.T, passwd, group, spec string) {
		file := func(name, text string) string {
			require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
			return filepath.Join(dir, name)
		}
		d := load(file("passwd", passwd), file("group", group))
		if u, err := d.Lookup(spec); err == nil {
			require.NotContains(t, append(u.Groups, u.UID), uint32(math.MaxUint32))
			require.Equal(t, u.GID, u.Groups[0])
			require.True(t, u.Home != "" && u.Shell != "")
		}
	})
}
