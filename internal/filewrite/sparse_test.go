package filewrite

import (
	"bytes"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestContentIsExactHoweverItIsCut(t *testing.T) {
	random, name := rand.New(rand.NewPCG(1, 2)), filepath.Join(t.TempDir(), "file")
	for range 200 {
		var content []byte
		for range random.IntN(6) {
			content = append(content, bytes.Repeat([]byte{byte(random.IntN(2))}, random.IntN(3*blockSize))...)
		}
		file, err := os.Create(name)
		require.NoError(t, err)
		require.NoError(t, Fill(file, func(w io.Writer) error {
			for piece := range slices.Chunk(content, 1+random.IntN(2*blockSize)) {
				n, err := w.Write(piece)
				require.NoError(t, err)
				require.Len(t, piece, n)
			}
			return nil
		}))
		require.NoError(t, file.Close())
		written, err := os.ReadFile(name)
		require.NoError(t, err)
		require.True(t, bytes.Equal(content, written))
	}
}
