package backup

import (
	"io"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestABackupGoesThroughALinkOrAPipe(t *testing.T) {
	dir := t.TempDir()
	file, link, pipe := filepath.Join(dir, "file"), filepath.Join(dir, "link"), filepath.Join(dir, "pipe")
	require.NoError(t, os.WriteFile(file, []byte("old"), 0o600))
	require.NoError(t, os.Symlink(file, link))
	require.NoError(t, writeBackup(link, []byte("new")))
	written, err := os.ReadFile(file)
	require.NoError(t, err)
	assert.Equal(t, "new", string(written))

	require.NoError(t, syscall.Mkfifo(pipe, 0o600))
	reader, err := os.OpenFile(pipe, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	require.NoError(t, err)
	defer reader.Close()
	require.NoError(t, writeBackup(pipe, []byte("sent")))
	written, err = io.ReadAll(reader)
	require.NoError(t, err)
	assert.Equal(t, "sent", string(written))
}
