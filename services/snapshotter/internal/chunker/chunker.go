// Package chunker does content-defined chunking at page boundaries, so that a run of pages is
// still cut into the same chunks after it has moved.
package chunker

import (
	"bytes"

	"github.com/cespare/xxhash/v2"
)

// Changing these breaks no stored image, but new images stop sharing chunks with old ones.
const (
	// PageSize is the unit of memory images and of ext4.
	PageSize = 4096
	minSize  = 4 * PageSize
	// MaxSize is the length of the longest chunk.
	MaxSize = 32 * PageSize
	// cutOdds makes the mean 32 KiB: small enough that a few changed pages cost
	// little, large enough to compress.
	cutOdds = 5
)

var zeroPage [PageSize]byte

// Chunk is a run of pages, none of which is all zeros.
type Chunk struct {
	Offset int64
	Data   []byte
}

// Cut appends the chunks of data, which begins at offset, and returns how many bytes it consumed.
// Unless final is set, pass the remainder again with the data that follows. Zero pages are
// skipped, so they give the same chunks as holes.
func Cut(chunks []Chunk, data []byte, offset int64, final bool) ([]Chunk, int) {
	start := 0
	emit := func(end, next int) {
		if end > start {
			chunks = append(chunks, Chunk{Offset: offset + int64(start), Data: data[start:end]})
		}
		start = next
	}
	for at := 0; at < len(data); at += PageSize {
		end := min(at+PageSize, len(data))
		page := data[at:end]
		switch size := end - start; {
		case bytes.Equal(page, zeroPage[:len(page)]):
			emit(at, end)
		case size == MaxSize, size >= minSize && xxhash.Sum64(page)%cutOdds == 0:
			emit(end, end)
		}
	}
	if final {
		emit(len(data), len(data))
	}
	return chunks, start
}
