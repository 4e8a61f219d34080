package process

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

// However the output is split into writes, the same text is shown, and only the marks are
// missing from it.
func FuzzMarks(f *testing.F) {
	const start = markStart + "n;"
	f.Add("$ "+start+"ls\aout\x1b"+start+"\a"+start+"cut", uint8(2))
	f.Add("\x1b\x1b]7717;other;x\a", uint8(0))
	f.Fuzz(func(t *testing.T, output string, size uint8) {
		show := func(size int) (string, []string) {
			var shown strings.Builder
			var marks []string
			filter := markFilter{out: &shown, start: []byte(start), onMark: func(line string) { marks = append(marks, start+line+string(markEnd)) }}
			for piece := range slices.Chunk([]byte(output), size) {
				_, err := filter.Write(piece)
				require.NoError(t, err)
				require.Less(t, len(filter.held), len(start)+maxMark)
			}
			require.NoError(t, filter.flush())
			return shown.String(), marks
		}
		whole, marks := show(len(output) + 1)
		pieces, sameMarks := show(int(size) + 1)
		require.Equal(t, whole, pieces)
		require.Equal(t, marks, sameMarks)
		require.Len(t, output, len(whole)+len(strings.Join(marks, "")))
	})
}
