package pack

import (
	"context"
	"crypto/sha256"
	"slices"

	"golang.org/x/sync/errgroup"

	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
	"github.com/coppice/coppice/services/snapshotter/internal/workers"
)

// Writer stores the chunks that are not in its inventory. It keeps their order, so that a fetch
// needs few range requests. It is not safe for concurrent use.
type Writer struct {
	inventory *Inventory
	owner     bucket.Owner
	run       workers.Runner
	// ctx ends at the first failed upload.
	ctx     context.Context
	cancel  context.CancelFunc
	uploads *errgroup.Group
	written map[bucket.Pack]bool
	open    *openPack
	scratch []byte
}

type openPack struct {
	index
	cipher seal.Cipher
	data   []byte
	has    map[seal.ID]bool
}

// NewWriter returns a writer of an owner's packs, which must be closed.
func (s *Inventory) NewWriter(ctx context.Context, owner bucket.Owner, run workers.Runner) (*Writer, error) {
	if err := s.preloadIndexes(ctx); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	uploads, ctx := errgroup.WithContext(ctx)
	return &Writer{inventory: s, owner: owner, run: run, ctx: ctx, cancel: cancel, uploads: uploads, written: map[bucket.Pack]bool{}}, nil
}

// Add queues chunks for upload, and returns where each will be once Flush has returned.
func (w *Writer) Add(chunks [][]byte) ([]Ref, error) {
	if w.ctx.Err() != nil {
		return nil, context.Cause(w.ctx)
	}
	refs, compressed := w.prepare(chunks)
	for i := range refs {
		if refs[i].Pack == "" {
			// The same chunk may have occurred earlier in this call.
			refs[i].Pack = w.findChunk(refs[i].ID)
		}
		if refs[i].Pack == "" {
			if err := w.append(refs[i].ID, compressed[i]); err != nil {
				return nil, err
			}
			refs[i].Pack = w.open.pack
		}
	}
	return refs, nil
}

// prepare computes the chunks' ids, and compresses the new chunks.
func (w *Writer) prepare(chunks [][]byte) ([]Ref, [][]byte) {
	// frameRoom covers zstd's headers. If it did not, append would allocate.
	const frameRoom = 32
	refs, compressed := make([]Ref, len(chunks)), make([][]byte, len(chunks))
	room := 0
	for _, chunk := range chunks {
		room += len(chunk) + frameRoom
	}
	w.scratch = slices.Grow(w.scratch[:0], room)
	for i, chunk := range chunks {
		start := room - len(chunk) - frameRoom
		compressed[i], room = w.scratch[start:start:room], start
	}

	w.run(len(chunks), func(i int) {
		if refs[i] = w.identify(chunks[i]); refs[i].Pack == "" {
			compressed[i] = w.inventory.shared.encoder.EncodeAll(chunks[i], compressed[i])
		}
	})
	return refs, compressed
}

// identify returns a chunk's id and pack. The pack is empty if the chunk is not stored yet.
func (w *Writer) identify(chunk []byte) Ref {
	digest := sha256.Sum256(chunk)
	if operator := w.inventory.keys[bucket.Operator]; operator != nil && w.owner != bucket.Operator {
		id := operator.ID(digest)
		if pack := w.findChunk(id); pack != "" {
			return Ref{id, pack}
		}
	}
	id := w.inventory.keys[w.owner].ID(digest)
	return Ref{id, w.findChunk(id)}
}

func (w *Writer) findChunk(id seal.ID) bucket.Pack {
	if w.open != nil && w.open.has[id] {
		return w.open.pack
	}
	if x := w.inventory.shared.indexCache.findChunk(id); x != nil && (w.written[x.pack] || w.inventory.isIntact(x)) {
		return x.pack
	}
	return ""
}

func (w *Writer) append(id seal.ID, compressed []byte) error {
	length := len(compressed) + seal.Overhead
	if w.open != nil && (len(w.open.data)+length > maxSize || len(w.open.ids) == maxChunks) {
		w.uploadPack()
	}
	if w.open == nil {
		if err := w.startPack(); err != nil {
			return err
		}
	}
	p := w.open
	p.data = p.cipher.Seal(p.data, uint32(len(p.data)), compressed, id[:])
	p.ids, p.lengths, p.has[id] = append(p.ids, id), append(p.lengths, uint32(length)), true
	return nil
}

func (w *Writer) startPack() error {
	select {
	case buffer := <-w.inventory.shared.buffers:
		if buffer == nil {
			buffer = make([]byte, 0, maxSize)
		}
		pack := w.owner.NewPack()
		w.open = &openPack{
			index: index{pack: pack}, cipher: w.inventory.keys[w.owner].PackCipher(pack.Data()),
			data: append(buffer[:0], header...), has: map[seal.ID]bool{},
		}
		return nil
	case <-w.ctx.Done():
		return context.Cause(w.ctx)
	}
}

func (w *Writer) uploadPack() {
	shared, x, data := w.inventory.shared, w.open.index, w.open.data
	x.packSize = uint64(len(data))
	w.open, w.written[x.pack] = nil, true
	shared.indexCache.add(&x)
	w.uploads.Go(func() error {
		_, err := w.inventory.objects.Put(w.ctx, x.pack.Data(), data)
		shared.buffers <- data
		if err == nil {
			err = w.uploadIndex(x)
		}
		if err != nil {
			shared.indexCache.remove(x.pack)
		}
		return err
	})
}

func (w *Writer) uploadIndex(x index) error {
	stored := &storedv1.Index{Lengths: x.lengths}
	for _, id := range x.ids {
		stored.Ids = append(stored.Ids, id[:]...)
	}
	object, err := w.inventory.keys[w.owner].Encode(x.pack.Index(), nil, stored)
	if err != nil {
		return err
	}
	if x.version, err = w.inventory.objects.Put(w.ctx, x.pack.Index(), object); err != nil {
		return err
	}
	w.inventory.shared.indexCache.add(&x)
	return nil
}

// Flush returns once every chunk is durable. Nothing can be added after it.
func (w *Writer) Flush() error {
	if w.open != nil {
		w.uploadPack()
	}
	return w.uploads.Wait()
}

// Close discards what has not been flushed.
func (w *Writer) Close() {
	w.cancel()
	_ = w.uploads.Wait() // Add or Flush has reported it, or the caller has given up.
	if w.open != nil {
		w.inventory.shared.buffers <- w.open.data
		w.open = nil
	}
}
