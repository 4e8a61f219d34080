package cli

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestMarksAreTakenOutHoweverOutputIsCut(t *testing.T) {
	const start = markStart + "nonce;"
	old := "$ " + start + "replayed\a"
	others := "\x1b[1m" + markStart + "forged;x\a" + start + strings.Repeat("x", maxMark) + "\a\x1b"
	output := []byte(old + start + "rm -rf x\a" + others + start + "\a" + start + "cut off")

	for _, size := range []int{1, 2, 7, 100, len(output)} {
		var shown strings.Builder
		var lines []string
		filter := markFilter{out: &shown, start: []byte(start), replayed: uint64(len(old)), onMark: func(line string) { lines = append(lines, line) }}
		for piece := range slices.Chunk(output, size) {
			_, err := filter.Write(piece)
			require.NoError(t, err)
		}
		require.NoError(t, filter.flush())
		assert.Equal(t, "$ "+others+start+"cut off", shown.String(), size)
		assert.Equal(t, []string{"rm -rf x", ""}, lines, size)
	}
}
