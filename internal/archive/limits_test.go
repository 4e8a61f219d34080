//go:build long

package archive_test

import (
	"archive/tar"
	"bytes"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/coppice/coppice/internal/archive"
)

func TestTheLimitOfDirectories(t *testing.T) {
	// Each counts for 256 bytes of the 64 MiB. Naming one again counts too, and spares the disk.
	const endOfArchive = 1024
	one := build(t, &tar.Header{Typeflag: tar.TypeDir, Name: strings.Repeat("d", 192), Mode: 0o700}).Bytes()
	unpack := func(count int) error {
		entries := make([]io.Reader, count)
		for i := range entries {
			entries[i] = bytes.NewReader(one[:len(one)-endOfArchive])
		}
		return archive.Unpack(io.MultiReader(entries...), t.TempDir())
	}
	assert.NoError(t, unpack(1<<18))
	err := unpack(1<<18 + 1)
	assert.ErrorIs(t, err, archive.ErrInvalid)
	assert.ErrorContains(t, err, "too many directories")
}
