package pack

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
)

const (
	maxRange = 8 << 20
	// maxGap is the most unwanted bytes that a range includes to save another request.
	maxGap = 256 << 10
	// indexReads is how many indexes one call downloads at a time.
	indexReads = 8
)

var rangeBuffers = sync.Pool{New: func() any { return new([maxRange]byte) }}

// Reader reads packs for one transfer.
type Reader struct {
	shared  *Shared
	objects *bucket.Bucket
	keys    seal.Keys
}

// NewReader returns a reader for the packs whose owners are in keys.
func (s *Shared) NewReader(objects *bucket.Bucket, keys seal.Keys) *Reader {
	return &Reader{shared: s, objects: objects, keys: keys}
}

// Locate finds chunks in packs. It omits a chunk that no intact index lists, and then also returns
// the error of a damaged index, if there was one.
func (r *Reader) Locate(ctx context.Context, ids []seal.ID, packs []bucket.Pack) (map[seal.ID]Location, error) {
	wanted := make(map[seal.ID]bool, len(ids))
	for _, id := range ids {
		wanted[id] = true
	}
	found := make(map[seal.ID]Location, len(wanted))
	err := r.eachIndex(ctx, packs, func(x *index) {
		offset := uint32(len(header))
		for i, id := range x.ids {
			if wanted[id] {
				found[id] = Location{Ref{id, x.pack}, offset, x.lengths[i]}
			}
			offset += x.lengths[i]
		}
	})
	if len(found) == len(wanted) {
		return found, nil
	}
	return found, err
}

// eachIndex visits the indexes of packs. It skips damaged ones, and returns the error of the last
// of those.
func (r *Reader) eachIndex(ctx context.Context, packs []bucket.Pack, visit func(*index)) (damage error) {
	for batch := range slices.Chunk(packs, indexReads) {
		indexes, errs := make([]*index, len(batch)), make([]error, len(batch))
		var group errgroup.Group
		for i, pack := range batch {
			if indexes[i] = r.shared.indexCache.index(pack); indexes[i] != nil {
				continue
			}
			group.Go(func() error {
				if indexes[i], errs[i] = r.readIndex(ctx, pack); seal.IsDamaged(errs[i]) {
					r.shared.indexCache.remove(pack)
					return nil
				}
				return errs[i]
			})
		}
		if err := group.Wait(); err != nil {
			return err
		}
		for i, x := range indexes {
			if x == nil {
				damage = errs[i]
			} else {
				visit(x)
			}
		}
	}
	return damage
}

func (r *Reader) readIndex(ctx context.Context, pack bucket.Pack) (*index, error) {
	object, version, err := seal.Get(ctx, r.objects, pack.Index())
	if errors.Is(err, bucket.ErrAbsent) {
		return nil, seal.Damaged(pack.Index(), "is missing")
	}
	if err != nil {
		return nil, err
	}
	var stored storedv1.Index
	if err := r.keys[pack.Owner()].Decode(pack.Index(), object, nil, &stored); err != nil {
		return nil, err
	}
	ids, ok := SplitIDs(stored.GetIds(), len(stored.GetLengths()))
	if !ok {
		return nil, seal.Damaged(pack.Index(), "cannot be parsed")
	}
	x := &index{pack: pack, version: version, ids: ids, lengths: stored.GetLengths(), packSize: uint64(len(header))}
	for _, length := range x.lengths {
		x.packSize += uint64(length)
	}
	if x.packSize > maxSize {
		return nil, seal.Damaged(pack.Index(), "lists more data than fits in a pack")
	}
	r.shared.indexCache.add(x)
	return x, nil
}

// Ranges groups chunks into those that one request can read.
func Ranges(chunks map[seal.ID]Location) [][]Location {
	sorted := make([]Location, 0, len(chunks))
	for _, chunk := range chunks {
		sorted = append(sorted, chunk)
	}
	slices.SortFunc(sorted, func(a, b Location) int {
		return cmp.Or(cmp.Compare(a.Pack, b.Pack), cmp.Compare(a.offset, b.offset))
	})
	var ranges [][]Location
	for len(sorted) > 0 {
		first, n := sorted[0], 1
		for n < len(sorted) && sorted[n].Pack == first.Pack &&
			sorted[n].offset-sorted[n-1].end() <= maxGap && sorted[n].end()-first.offset <= maxRange {
			n++
		}
		ranges, sorted = append(ranges, sorted[:n]), sorted[n:]
	}
	return ranges
}

func (l Location) end() uint32 { return l.offset + l.length }

// Read downloads one of the groups that Ranges returned, and calls use with each verified chunk.
// The data is valid until use returns.
func (r *Reader) Read(ctx context.Context, chunks []Location, use func(seal.ID, []byte) error) error {
	if err := r.shared.downloads.Acquire(ctx, 1); err != nil {
		return err
	}
	defer r.shared.downloads.Release(1)

	for range seal.MaxReads {
		if err := r.read(ctx, chunks, use); !errors.Is(err, errCorrupt) {
			return err
		}
	}
	return r.markDamaged(ctx, chunks[0].Pack)
}

var errCorrupt = errors.New("is truncated or fails its checksum")

func (r *Reader) read(ctx context.Context, chunks []Location, use func(seal.ID, []byte) error) error {
	pack, start, end := chunks[0].Pack, chunks[0].offset, chunks[len(chunks)-1].end()
	buffer := rangeBuffers.Get().(*[maxRange]byte)
	defer rangeBuffers.Put(buffer)
	data, err := r.objects.GetRange(ctx, pack.Data(), start, end-start, buffer[:])
	if errors.Is(err, bucket.ErrAbsent) {
		return seal.Damaged(pack.Data(), "is missing")
	}
	if err != nil {
		return err
	}
	if len(data) != int(end-start) {
		return errCorrupt
	}
	cipher := r.keys[pack.Owner()].PackCipher(pack.Data())
	var content []byte
	for _, chunk := range chunks {
		sealed := data[chunk.offset-start : chunk.end()-start]
		compressed, err := cipher.Open(sealed[:0], chunk.offset, sealed, chunk.ID[:])
		if err == nil {
			content, err = r.shared.decoder.DecodeAll(compressed, content[:0])
		}
		if err != nil {
			return errCorrupt
		}
		if err := use(chunk.ID, content); err != nil {
			return err
		}
	}
	return nil
}

// markDamaged stops later uploads from reusing the pack's chunks. Uploads never read a pack, so
// they would not notice the damage.
func (r *Reader) markDamaged(ctx context.Context, pack bucket.Pack) error {
	// The failure of another range may have cancelled ctx already.
	if _, err := r.objects.Put(context.WithoutCancel(ctx), pack.Damaged(), nil); err != nil {
		slog.Warn("could not mark a damaged pack", "pack", pack, "error", err)
	}
	return seal.Damaged(pack.Data(), errCorrupt.Error())
}
