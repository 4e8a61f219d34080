package chunker_test

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/coppice/coppice/services/snapshotter/internal/chunker"
)

func randomPages(seed byte, count int) []byte {
	data := make([]byte, count*chunker.PageSize)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

// files are runs of zero, repeated and random pages, and may end within a page.
var files = rapid.Custom(func(t *rapid.T) []byte {
	var data []byte
	for range rapid.IntRange(1, 8).Draw(t, "runs") {
		count, seed := rapid.IntRange(1, 80).Draw(t, "pages"), rapid.Byte().Draw(t, "seed")
		data = append(data, rapid.SampledFrom([][]byte{
			randomPages(seed, count), bytes.Repeat(randomPages(seed, 1), count), make([]byte, count*chunker.PageSize),
		}).Draw(t, "run")...)
	}
	return data[:len(data)-rapid.IntRange(0, chunker.PageSize-1).Draw(t, "short")]
})

func TestChunksHoldAllButTheZeroPages(t *testing.T) {
	for seed := range 100 {
		data := files.Example(seed)
		chunks, used := chunker.Cut(nil, data, 0, true)
		require.Equal(t, len(data), used)
		rebuilt, end := make([]byte, len(data)), int64(0)
		for _, chunk := range chunks {
			require.GreaterOrEqual(t, chunk.Offset, end)
			require.Zero(t, chunk.Offset%chunker.PageSize)
			require.LessOrEqual(t, len(chunk.Data), chunker.MaxSize)
			for page := range slices.Chunk(chunk.Data, chunker.PageSize) {
				require.NotEmpty(t, bytes.Trim(page, "\x00"))
			}
			end = chunk.Offset + int64(copy(rebuilt[chunk.Offset:], chunk.Data))
		}
		require.True(t, bytes.Equal(data, rebuilt), "seed %d", seed)
	}
}

func TestTheWindowDoesNotMoveTheCuts(t *testing.T) {
	for seed := range 100 {
		data := files.Example(seed)
		want, _ := chunker.Cut(nil, data, 0, true)
		var got []chunker.Chunk
		for at, used := 0, 0; at < len(data); at += used {
			end := min(at+chunker.MaxSize+seed*chunker.PageSize, len(data))
			got, used = chunker.Cut(got, data[at:end], int64(at), end == len(data))
			require.Positive(t, used)
		}
		require.Equal(t, want, got, "seed %d", seed)
	}
}

func TestInsertedPagesChangeOnlyNearbyChunks(t *testing.T) {
	data := randomPages(0, 1000)
	before, _ := chunker.Cut(nil, data, 0, true)
	known := map[string]bool{}
	for _, chunk := range before {
		known[string(chunk.Data)] = true
	}
	for seed := range 100 {
		at := rapid.IntRange(0, 1000).Example(seed) * chunker.PageSize
		inserted := randomPages(byte(1+seed), 1+seed%7)
		after, _ := chunker.Cut(nil, slices.Concat(data[:at], inserted, data[at:]), 0, true)
		changed := -len(inserted)
		for _, chunk := range after {
			if !known[string(chunk.Data)] {
				changed += len(chunk.Data)
			}
		}
		require.LessOrEqual(t, changed, 3*chunker.MaxSize, "seed %d", seed)
	}
}
