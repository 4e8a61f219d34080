package layers

import (
	"archive/tar"
	"strings"
	"testing"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"

	"github.com/coppice/coppice/services/node/internal/ext4"
)

func TestTheLimitsOfAnImage(t *testing.T) {
	const size = 4 * units.MiB
	errorOf := func(layers ...[]item) error {
		_, err := build(t, size, layers...)
		return err
	}
	assert.NoError(t, errorOf(make([][]item, 256)...))
	assert.ErrorContains(t, errorOf(make([][]item, 257)...), "more than 256 layers")

	assert.NoError(t, errorOf([]item{file("file", strings.Repeat("\x00", 2*size-entryBytes))}))
	assert.ErrorContains(t, errorOf([]item{file("file", strings.Repeat("\x00", 2*size-entryBytes+1))}), "twice its disk")

	nearlyFull := &Tree{disk: &ext4.Writer{Root: ext4.NewDirectory(0)}, fresh: map[entry]bool{}, limit: size, memory: units.GiB - entryMemory - 1}
	assert.NoError(t, nearlyFull.Apply(pack(t, []item{other(tar.TypeDir, "a", "")})))
	assert.ErrorContains(t, nearlyFull.Apply(pack(t, []item{other(tar.TypeDir, "b", "")})), "too many files")
}
