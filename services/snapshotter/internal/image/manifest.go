package image

import (
	"context"
	"io/fs"

	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/chunker"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
)

// These are part of the stored format.
const (
	pageSize     = chunker.PageSize
	segmentSize  = 64 << 20
	segmentPages = segmentSize / pageSize
)

// manifest is a stored manifest: its encrypted part and its clear list of packs.
type manifest struct {
	storedv1.Manifest
	key   string
	packs []bucket.Pack
}

// readManifest returns the object's version even if the manifest is damaged.
func (t *transfer) readManifest(ctx context.Context, ref Ref) (*manifest, string, error) {
	object, version, err := seal.Get(ctx, t.objects, ref.key())
	if err != nil {
		return nil, "", err
	}
	if err := t.loadKey(ctx, ref.Owner); err != nil {
		return nil, version, err
	}
	m := &manifest{key: ref.key()}
	var list storedv1.PackList
	if err := t.keys[ref.Owner].Decode(m.key, object, &list, &m.Manifest); err != nil {
		return nil, version, err
	}
	for _, name := range list.GetPacks() {
		pack := bucket.Pack(name)
		if pack.Owner() != ref.Owner && pack.Owner() != bucket.Operator {
			return nil, version, seal.Damaged(m.key, "refers to another organisation's pack")
		}
		if err := t.loadKey(ctx, pack.Owner()); err != nil {
			return nil, version, err
		}
		m.packs = append(m.packs, pack)
	}
	if !m.isValid() {
		return nil, version, seal.Damaged(m.key, "cannot be parsed")
	}
	return m, version, nil
}

func (m *manifest) isValid() bool {
	for _, file := range m.GetFiles() {
		if !fs.ValidPath(file.GetPath()) {
			return false
		}
		for _, segment := range file.GetSegments() {
			if len(segment.GetRecipe()) != seal.IDSize || len(segment.GetPacks()) == 0 {
				return false
			}
			for _, position := range segment.GetPacks() {
				if int(position) >= len(m.packs) {
					return false
				}
			}
		}
	}
	return true
}

func (m *manifest) encode(key *seal.Key) ([]byte, error) {
	var list storedv1.PackList
	for _, pack := range m.packs {
		list.Packs = append(list.Packs, string(pack))
	}
	return key.Encode(m.key, &list, &m.Manifest)
}

// packsOf returns the packs of a segment, the recipe's first.
func (m *manifest) packsOf(segment *storedv1.Segment) []bucket.Pack {
	packs := make([]bucket.Pack, len(segment.GetPacks()))
	for i, position := range segment.GetPacks() {
		packs[i] = m.packs[position]
	}
	return packs
}

// packUses counts how often the image uses each of an owner's packs.
func (m *manifest) packUses(owner bucket.Owner) map[bucket.Pack]uint32 {
	uses := map[bucket.Pack]uint32{}
	for i, pack := range m.packs {
		if pack.Owner() == owner && i < len(m.GetPackUses()) {
			uses[pack] = m.GetPackUses()[i]
		}
	}
	return uses
}
