package volume

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestScrubErasesDeletedFilesAndKeepsTheOthers(t *testing.T) {
	tree, image := t.TempDir(), Image(t.TempDir())
	run := func(name string, args ...string) string {
		output, err := e2fsprogs(t.Context(), name, append(args, image.Disk())...)
		require.NoError(t, err, string(output))
		return string(output)
	}
	debug := func(commands ...string) {
		script := filepath.Join(t.TempDir(), "script")
		require.NoError(t, os.WriteFile(script, []byte(strings.Join(commands, "\n")+"\n"), 0o600))
		run("debugfs", "-w", "-f", script)
	}
	kept, logged := strings.Repeat("a file that stays ", 1000), filepath.Join(t.TempDir(), "block")
	require.NoError(t, os.WriteFile(logged, bytes.Repeat([]byte("left in the log."), 256), 0o600))
	for name, content := range map[string]string{"a": kept, "deleted": strings.Repeat("left in a block", 1000), "z": kept} {
		require.NoError(t, os.WriteFile(filepath.Join(tree, name), []byte(content), 0o600))
	}
	require.NoError(t, os.Mkdir(filepath.Dir(image.Disk()), 0o700))
	require.NoError(t, os.WriteFile(image.Disk(), nil, 0o600))
	require.NoError(t, os.Truncate(image.Disk(), 32*units.MiB))
	// Small groups give a small disk several of them.
	run("mkfs.ext4", "-q", "-F", "-T", "default", "-b", "4096", "-g", "2048", "-d", tree)
	debug(`ea_set deleted user.note "left in an inode"`, "rm deleted")
	debug("journal_open", "journal_write -b 8000 "+logged, "journal_close")

	count := func(text string) int {
		disk, err := os.ReadFile(image.Disk())
		require.NoError(t, err)
		return bytes.Count(disk, []byte(text))
	}
	leftovers := []string{"left in a block", "left in an inode", "left in the log"}
	for _, text := range leftovers {
		require.NotZero(t, count(text), text)
	}
	require.NoError(t, image.Scrub(t.Context()))
	for _, text := range leftovers {
		assert.Zero(t, count(text), text)
	}
	run("e2fsck", "-f", "-n")
	for _, name := range []string{"a", "z"} {
		assert.Contains(t, run("debugfs", "-R", "cat "+name), kept)
	}
}

func TestScrubRefusesADiskThatIsNotExt4(t *testing.T) {
	image := Image(t.TempDir())
	require.NoError(t, os.Mkdir(filepath.Dir(image.Disk()), 0o700))
	require.NoError(t, os.WriteFile(image.Disk(), make([]byte, units.MiB), 0o600))
	assert.ErrorContains(t, image.Scrub(t.Context()), "e2fsck")
}
