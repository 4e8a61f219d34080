//go:build long

package image

import (
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
)

// A recipe's pieces are sorted, lie within its segment, and survive a round trip.
func FuzzRecipe(f *testing.F) {
	for _, last := range []int64{3 * pageSize, segmentSize} {
		encoded, err := encodeRecipe([]piece{{offset: pageSize, size: pageSize}, {offset: last, size: 10}}, 0)
		require.NoError(f, err)
		f.Add(encoded, uint32(1))
	}
	repository, err := NewRepository(&bucket.Bucket{}, nil)
	require.NoError(f, err)
	f.Fuzz(func(t *testing.T, encoded []byte, number uint32) {
		read := func(encoded []byte) ([]piece, error) {
			repository.recipes.Add(seal.ID{}, encoded)
			return repository.newTransfer().pieces(t.Context(), &manifest{}, &storedv1.Segment{Number: number, Recipe: make([]byte, seal.IDSize)})
		}
		pieces, err := read(encoded)
		if err != nil {
			require.True(t, seal.IsDamaged(err), "%v", err)
			return
		}
		start := int64(number) * segmentSize
		at := start
		for _, p := range pieces {
			require.True(t, at <= p.offset && p.offset <= p.end() && p.end() <= start+segmentSize, "%v", p)
			at = p.end()
		}
		written, err := encodeRecipe(pieces, start)
		require.NoError(t, err)
		again, err := read(written)
		require.NoError(t, err)
		require.Equal(t, pieces, again)
	})
}

// A valid manifest names no file outside the image, and no pack outside its list.
func FuzzManifest(f *testing.F) {
	for _, path := range []string{"disk/disk.ext4", "../a"} {
		segment := &storedv1.Segment{Recipe: make([]byte, seal.IDSize), Packs: []uint32{1, 0}}
		encoded, err := proto.Marshal(&storedv1.Manifest{Files: []*storedv1.File{{Path: path, Size: 1, Segments: []*storedv1.Segment{segment}}}, PackUses: []uint32{1}})
		require.NoError(f, err)
		f.Add(encoded)
	}
	f.Fuzz(func(t *testing.T, encoded []byte) {
		m := &manifest{packs: []bucket.Pack{"operator/A", "org-a/B"}}
		if proto.Unmarshal(encoded, &m.Manifest) != nil || !m.isValid() {
			return
		}
		require.NotContains(t, m.packUses(bucket.Operator), m.packs[1])
		for _, file := range m.GetFiles() {
			require.True(t, filepath.IsLocal(file.GetPath()), file.GetPath())
			for _, segment := range file.GetSegments() {
				require.Len(t, segment.GetRecipe(), seal.IDSize)
				require.True(t, slices.Contains(m.packs, m.packsOf(segment)[0]))
			}
		}
	})
}
