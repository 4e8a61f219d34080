package prereq

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestMissingProgramsAreNamedForTheHostsPackageManager(t *testing.T) {
	for programs, advice := range map[string]string{
		"apt-get":                  "missing: run `sudo apt-get install --no-install-recommends redis-server btrfs-progs e2fsprogs mount mmdebstrap`",
		"dnf resize2fs":            "mmdebstrap to build, and run `sudo dnf install valkey btrfs-progs util-linux`",
		"zypper mmdebstrap":        "missing: run `sudo zypper install valkey btrfsprogs e2fsprogs util-linux`",
		"pacman valkey-server":     "run `sudo pacman -S btrfs-progs e2fsprogs util-linux`",
		"redis-server losetup apk": "run `sudo apt-get install --no-install-recommends btrfs-progs e2fsprogs mmdebstrap`",
	} {
		dir := t.TempDir()
		t.Setenv("PATH", dir)
		for name := range strings.FieldsSeq(programs) {
			require.NoError(t, os.WriteFile(filepath.Join(dir, name), nil, 0o755))
		}
		_, err := Programs(true, true, true)
		assert.ErrorContains(t, err, advice)
	}
}
