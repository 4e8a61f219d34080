package image

import (
	"bytes"
	"context"

	"google.golang.org/protobuf/proto"

	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/pack"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
)

// piece is a chunk with its position in a file. A recipe is the list of a segment's pieces.
type piece struct {
	pack.Ref
	offset, size int64
}

func (p piece) end() int64 { return p.offset + p.size }

func idsOf(pieces []piece) []seal.ID {
	ids := make([]seal.ID, len(pieces))
	for i, p := range pieces {
		ids[i] = p.ID
	}
	return ids
}

// encodeRecipe encodes the sorted pieces of the segment that begins at start.
func encodeRecipe(pieces []piece, start int64) ([]byte, error) {
	var recipe storedv1.Recipe
	for _, p := range pieces {
		recipe.Ids = append(recipe.Ids, p.ID[:]...)
		recipe.Gaps = append(recipe.Gaps, uint32((p.offset-start)/pageSize))
		recipe.Sizes = append(recipe.Sizes, uint32(p.size))
		start = p.end()
	}
	return proto.Marshal(&recipe)
}

// pieces returns a segment's chunks in order, without their packs.
func (t *transfer) pieces(ctx context.Context, m *manifest, segment *storedv1.Segment) ([]piece, error) {
	encoded, err := t.readRecipe(ctx, m, segment)
	if err != nil {
		return nil, err
	}
	var recipe storedv1.Recipe
	err = proto.Unmarshal(encoded, &recipe)
	ids, ok := pack.SplitIDs(recipe.GetIds(), len(recipe.GetSizes()))
	if err != nil || !ok || len(recipe.GetGaps()) != len(ids) {
		return nil, seal.Damaged(m.key, "has a recipe that cannot be parsed")
	}
	start := int64(segment.GetNumber()) * segmentSize
	pieces, at := make([]piece, len(ids)), start
	for i, id := range ids {
		pieces[i] = piece{pack.Ref{ID: id}, at + int64(recipe.GetGaps()[i])*pageSize, int64(recipe.GetSizes()[i])}
		at = pieces[i].end()
	}
	if at > start+segmentSize {
		return nil, seal.Damaged(m.key, "has a recipe that overruns its segment")
	}
	return pieces, nil
}

func (t *transfer) readRecipe(ctx context.Context, m *manifest, segment *storedv1.Segment) ([]byte, error) {
	id := seal.ID(segment.GetRecipe())
	encoded, ok := t.repository.recipes.Get(id)
	if ok {
		return encoded, nil
	}
	found, err := t.locateAll(ctx, m, []seal.ID{id}, m.packsOf(segment)[:1])
	if err != nil {
		return nil, err
	}
	err = t.reader.Read(ctx, []pack.Location{found[id]}, func(_ seal.ID, data []byte) error {
		encoded = bytes.Clone(data)
		t.repository.recipes.Add(id, encoded)
		return nil
	})
	return encoded, err
}

func (t *transfer) locateAll(ctx context.Context, m *manifest, ids []seal.ID, packs []bucket.Pack) (map[seal.ID]pack.Location, error) {
	found, err := t.reader.Locate(ctx, ids, packs)
	if err != nil {
		return nil, err
	}
	for _, id := range ids {
		if _, ok := found[id]; !ok {
			return nil, seal.Damaged(m.key, "needs a chunk that is in none of its packs")
		}
	}
	return found, nil
}
