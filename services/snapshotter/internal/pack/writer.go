package pack

import (
	"context"
	"crypto/sha256"
	"slices"

	"golang.org/x/sync/errgroup"

	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/pace"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
)

// Writer stores the chunks that its stock lacks, in the order given, so that they
// are read back in few ranges. It is for one goroutine.
type Writer struct {
	stock *Stock
	owner bucket.Owner
	pace  pace.Pace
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
	box  seal.Box
	data []byte
	has  map[seal.ID]bool
}

// NewWriter returns a writer of an owner's packs, which must be closed.
func (s *Stock) NewWriter(ctx context.Context, owner bucket.Owner, pace pace.Pace) (*Writer, error) {
	if err := s.recall(ctx); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	uploads, ctx := errgroup.WithContext(ctx)
	return &Writer{stock: s, owner: owner, pace: pace, ctx: ctx, cancel: cancel, uploads: uploads, written: map[bucket.Pack]bool{}}, nil
}

// Add says where each chunk will be once Flush has returned.
func (w *Writer) Add(chunks [][]byte) ([]Ref, error) {
	if w.ctx.Err() != nil {
		return nil, context.Cause(w.ctx)
	}
	refs, compressed := w.prepare(chunks)
	for i := range refs {
		if refs[i].Pack == "" {
			// It may have come earlier among these chunks.
			refs[i].Pack = w.holder(refs[i].ID)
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

// prepare names chunks, and compresses the new ones.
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

	w.pace(len(chunks), func(i int) {
		if refs[i] = w.name(chunks[i]); refs[i].Pack == "" {
			compressed[i] = w.stock.shelf.encoder.EncodeAll(chunks[i], compressed[i])
		}
	})
	return refs, compressed
}

// name leaves the pack empty for a chunk that has to be stored.
func (w *Writer) name(chunk []byte) Ref {
	digest := sha256.Sum256(chunk)
	if operator := w.stock.keys[bucket.Operator]; operator != nil && w.owner != bucket.Operator {
		id := operator.ID(digest)
		if pack := w.holder(id); pack != "" {
			return Ref{id, pack}
		}
	}
	id := w.stock.keys[w.owner].ID(digest)
	return Ref{id, w.holder(id)}
}

func (w *Writer) holder(id seal.ID) bucket.Pack {
	if w.open != nil && w.open.has[id] {
		return w.open.pack
	}
	if x := w.stock.shelf.catalog.holder(id); x != nil && (w.written[x.pack] || w.stock.holds(x)) {
		return x.pack
	}
	return ""
}

func (w *Writer) append(id seal.ID, compressed []byte) error {
	length := len(compressed) + seal.Overhead
	if w.open != nil && (len(w.open.data)+length > maxSize || len(w.open.ids) == maxChunks) {
		w.send()
	}
	if w.open == nil {
		if err := w.begin(); err != nil {
			return err
		}
	}
	p := w.open
	p.data = p.box.Seal(p.data, uint32(len(p.data)), compressed, id[:])
	p.ids, p.lengths, p.has[id] = append(p.ids, id), append(p.lengths, uint32(length)), true
	return nil
}

func (w *Writer) begin() error {
	select {
	case buffer := <-w.stock.shelf.buffers:
		if buffer == nil {
			buffer = make([]byte, 0, maxSize)
		}
		pack := w.owner.NewPack()
		w.open = &openPack{
			index: index{pack: pack}, box: w.stock.keys[w.owner].PackBox(pack.Data()),
			data: append(buffer[:0], header...), has: map[seal.ID]bool{},
		}
		return nil
	case <-w.ctx.Done():
		return context.Cause(w.ctx)
	}
}

func (w *Writer) send() {
	shelf, x, data := w.stock.shelf, w.open.index, w.open.data
	x.packSize = uint64(len(data))
	w.open, w.written[x.pack] = nil, true
	shelf.catalog.add(&x)
	w.uploads.Go(func() error {
		_, err := w.stock.objects.Put(w.ctx, x.pack.Data(), data)
		shelf.buffers <- data
		if err == nil {
			err = w.sendIndex(x)
		}
		if err != nil {
			shelf.catalog.forget(x.pack)
		}
		return err
	})
}

func (w *Writer) sendIndex(x index) error {
	stored := &storedv1.Index{Lengths: x.lengths}
	for _, id := range x.ids {
		stored.Ids = append(stored.Ids, id[:]...)
	}
	object, err := w.stock.keys[w.owner].Encode(x.pack.Index(), nil, stored)
	if err != nil {
		return err
	}
	if x.version, err = w.stock.objects.Put(w.ctx, x.pack.Index(), object); err != nil {
		return err
	}
	w.stock.shelf.catalog.add(&x)
	return nil
}

// Flush returns once every chunk is durable. Nothing can be added after it.
func (w *Writer) Flush() error {
	if w.open != nil {
		w.send()
	}
	return w.uploads.Wait()
}

// Close abandons what has not been flushed.
func (w *Writer) Close() {
	w.cancel()
	_ = w.uploads.Wait() // Add or Flush has reported it, or the caller has given up.
	if w.open != nil {
		w.stock.shelf.buffers <- w.open.data
		w.open = nil
	}
}
