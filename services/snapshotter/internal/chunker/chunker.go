// Package chunker cuts data at page boundaries that its content picks, so that
// pages which move as a run are still cut into the same chunks.
package chunker

import (
	"bytes"

	"github.com/cespare/xxhash/v2"
)

// A change to these breaks no stored image, but new ones stop sharing with old.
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

// Cut appends the chunks of data, which begins at offset, and says how many bytes
// it has dealt with. Unless data is final, the rest is to be given again with what
// follows it. Pages of zeros are left out, so they are cut just as holes are.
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
