package initrd

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestModulesComeAfterWhatTheyNeed(t *testing.T) {
	dir := t.TempDir()
	_, err := Modules(dir, "a")
	require.ErrorContains(t, err, "depmod")

	dependencies := "k/top-one.ko.xz: k/middle.ko.xz k/bottom.ko\r\n\nk/middle.ko.xz: k/bottom.ko\nk/bottom.ko:\nk/other.ko: k/bottom.ko\n"
	require.NoError(t, os.WriteFile(filepath.Join(dir, "modules.dep"), []byte(dependencies), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "modules.builtin"), []byte("k/ext4.ko\n"), 0o600))
	files, err := Modules(dir, "ext4", "top_one", "other")
	require.NoError(t, err)
	assert.Equal(t, []string{dir + "/k/bottom.ko", dir + "/k/middle.ko.xz", dir + "/k/top-one.ko.xz", dir + "/k/other.ko"}, files)

	_, err = Modules(dir, "absent")
	assert.ErrorContains(t, err, `no module "absent"`)
}
