// Package pack keeps chunks, compressed and encrypted, many to an object.
package pack

import (
	"runtime"

	"github.com/klauspost/compress/zstd"
	"golang.org/x/sync/semaphore"

	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/pace"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
)

const (
	// header begins a pack. Its last byte is the format's version.
	header = "coppack\x01"
	// maxSize weighs the number of requests against memory.
	maxSize = 16 << 20
	// maxChunks keeps the index of tiny chunks small.
	maxChunks = 4096
	// maxChunkSize fits the longest recipe.
	maxChunkSize = 1 << 20

	// Packs being filled or sent, and ranges being read, by all calls together.
	buffers   = 4
	downloads = 4
)

// Shelf is what the calls of one process share: buffers, codecs and known indexes.
type Shelf struct {
	catalog   *catalog
	encoder   *zstd.Encoder
	decoder   *zstd.Decoder
	buffers   chan []byte
	downloads *semaphore.Weighted
}

// NewShelf returns a shelf that knows no pack yet.
func NewShelf() (*Shelf, error) {
	workers := min(runtime.GOMAXPROCS(0), pace.MaxWorkers)
	encoder, err := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderCRC(false),
		zstd.WithEncoderConcurrency(workers), zstd.WithWindowSize(128<<10))
	if err != nil {
		return nil, err
	}
	decoder, err := zstd.NewReader(nil, zstd.WithDecoderConcurrency(workers), zstd.WithDecoderMaxMemory(maxChunkSize))
	if err != nil {
		return nil, err
	}
	catalog, err := newCatalog()
	if err != nil {
		return nil, err
	}
	shelf := &Shelf{
		catalog: catalog, encoder: encoder, decoder: decoder,
		buffers: make(chan []byte, buffers), downloads: semaphore.NewWeighted(downloads),
	}
	for range buffers {
		shelf.buffers <- nil
	}
	return shelf, nil
}

// Ref says which pack holds a chunk.
type Ref struct {
	ID   seal.ID
	Pack bucket.Pack
}

// Location says where in its pack a chunk is.
type Location struct {
	Ref
	offset, length uint32
}

// index lists the chunks of a pack, in order.
type index struct {
	pack bucket.Pack
	// version is that of the index's object, and empty until it has landed.
	version string
	ids     []seal.ID
	lengths []uint32
	// packSize is the length that the pack must have.
	packSize uint64
}

// SplitIDs reads ids that lie end to end, and reports whether there are count.
func SplitIDs(joined []byte, count int) ([]seal.ID, bool) {
	if len(joined) != count*seal.IDSize {
		return nil, false
	}
	ids := make([]seal.ID, count)
	for i := range ids {
		ids[i] = seal.ID(joined[i*seal.IDSize:])
	}
	return ids, true
}
