package textfile

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/textfile/textfiletest"
)

func FuzzDecode(f *testing.F) {
	for _, text := range []string{"", "a", "one\n\ntwo\n", "\u00e9\U0001f333\x00", "\xff\xfe\x00\xd8a", "\xe9t\xe9\r"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		require.LessOrEqual(t, len(Decode([]byte(text))), 2*len(text))
		require.Equal(t, "a\xe9", string(Decode([]byte("a\xe9" + text))[:2]), "what is not UTF-8 is for the caller to judge")
		for how, saved := range textfiletest.OnWindows(text) {
			require.Equal(t, text, string(Decode(saved)), how)
		}
	})
}
