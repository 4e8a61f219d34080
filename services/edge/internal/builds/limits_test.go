//go:build long

package builds

import (
	"archive/tar"
	"bytes"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// junkReader leaves the caller's buffer unchanged, which is faster than filling it.
type junkReader struct{}

func (junkReader) Read(p []byte) (int, error) { return len(p), nil }

func TestCopySizeLimit(t *testing.T) {
	check := func(size int64) error {
		var header bytes.Buffer
		require.NoError(t, tar.NewWriter(&header).WriteHeader(&tar.Header{Name: "file", Size: size}))
		return checkSize(io.MultiReader(&header, io.LimitReader(junkReader{}, size)))
	}
	// Each entry counts as one extra block.
	assert.NoError(t, check(4*units.GiB-4*units.KiB))
	assert.ErrorContains(t, check(4*units.GiB-4*units.KiB+1), "over 4 GiB")
}

func TestStoredFilesLimit(t *testing.T) {
	b := &Builds{dir: t.TempDir(), uploading: make(chan struct{}, 1)}
	sparse := filepath.Join(b.dir, "sparse")
	require.NoError(t, os.WriteFile(sparse, nil, 0o600))
	require.NoError(t, os.Truncate(sparse, 16*units.GiB))
	assert.NoError(t, b.PutFiles(t.Context(), "last", strings.NewReader("x")))
	assert.ErrorContains(t, b.PutFiles(t.Context(), "more", strings.NewReader("x")), "16 GiB")
}

func TestLogSizeLimit(t *testing.T) {
	// With its overhead, a line counts for 1 KiB.
	b, line := &Build{}, strings.Repeat("x", units.KiB-64)
	last := func(lines int) string {
		_, err := io.WriteString(b, strings.Repeat(line+"\n", lines))
		require.NoError(t, err)
		return b.progress.Entries[len(b.progress.Entries)-1].Message
	}
	assert.Equal(t, line, last(4096))
	assert.Contains(t, last(10), "left out")
	assert.Len(t, b.progress.Entries, 4097)
}
