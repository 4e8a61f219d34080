package layers

import (
	"archive/tar"
	"bytes"
	"testing"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func newTree(t *testing.T, diskBytes uint64) *Tree {
	tree, err := NewTree(t.TempDir(), "", diskBytes, func() error { return nil })
	require.NoError(t, err)
	return tree
}

// layer has one file.
func layer(t *testing.T, size int) *bytes.Buffer {
	var packed bytes.Buffer
	w := tar.NewWriter(&packed)
	require.NoError(t, w.WriteHeader(&tar.Header{Name: "file", Size: int64(size)}))
	_, err := w.Write(make([]byte, size))
	require.NoError(t, err)
	require.NoError(t, w.Close())
	return &packed
}

func TestTheLimitsOfAnImage(t *testing.T) {
	tree := newTree(t, units.MiB)
	for range 256 {
		require.NoError(t, tree.Apply(layer(t, 0)))
	}
	assert.ErrorContains(t, tree.Apply(layer(t, 0)), "more than 256 layers")

	assert.NoError(t, newTree(t, units.MiB).Apply(layer(t, 2*units.MiB-entryBytes)))
	assert.ErrorContains(t, newTree(t, units.MiB).Apply(layer(t, 2*units.MiB-entryBytes+1)), "twice its disk")
}
