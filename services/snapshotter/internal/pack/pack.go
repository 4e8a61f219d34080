// Package pack reads and writes packs: objects that each hold many compressed and encrypted
// chunks.
package pack

import (
	"runtime"

	"github.com/klauspost/compress/zstd"
	"golang.org/x/sync/semaphore"

	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
	"github.com/coppice/coppice/services/snapshotter/internal/workers"
)

const (
	// header begins a pack. Its last byte is the format's version.
	header = "coppack\x01"
	// maxSize trades the number of requests against memory.
	maxSize = 16 << 20
	// maxChunks keeps the index of tiny chunks small.
	maxChunks = 4096
	// maxChunkSize fits the longest recipe.
	maxChunkSize = 1 << 20

	// These limit, across all transfers, the packs being filled or uploaded and the ranges being
	// read.
	buffers   = 4
	downloads = 4
)

// Shared holds what all transfers of one process share: buffers, codecs and cached indexes.
type Shared struct {
	indexCache *indexCache
	encoder    *zstd.Encoder
	decoder    *zstd.Decoder
	buffers    chan []byte
	downloads  *semaphore.Weighted
}

// NewShared returns a Shared with an empty cache.
func NewShared() (*Shared, error) {
	concurrency := min(runtime.GOMAXPROCS(0), workers.Max)
	encoder, err := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderCRC(false),
		zstd.WithEncoderConcurrency(concurrency), zstd.WithWindowSize(128<<10))
	if err != nil {
		return nil, err
	}
	decoder, err := zstd.NewReader(nil, zstd.WithDecoderConcurrency(concurrency), zstd.WithDecoderMaxMemory(maxChunkSize))
	if err != nil {
		return nil, err
	}
	indexCache, err := newIndexCache()
	if err != nil {
		return nil, err
	}
	shared := &Shared{
		indexCache: indexCache, encoder: encoder, decoder: decoder,
		buffers: make(chan []byte, buffers), downloads: semaphore.NewWeighted(downloads),
	}
	for range buffers {
		shared.buffers <- nil
	}
	return shared, nil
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
	// version is that of the index's object, and is empty until that has been uploaded.
	version string
	ids     []seal.ID
	lengths []uint32
	// packSize is the length that the pack must have.
	packSize uint64
}

// SplitIDs splits concatenated ids, and reports whether there are exactly count.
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
