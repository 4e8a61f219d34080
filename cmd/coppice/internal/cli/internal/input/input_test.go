package input

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/textfile/textfiletest"
)

// A text file reads the same in each encoding that Windows programs save it in.
func FuzzTextFiles(f *testing.F) {
	f.Add("package p\n\ndecision := {\"verdict\": \"deny\", \"reason\": `n\u00e9e\nhere`}\n")
	path := filepath.Join(f.TempDir(), "text")
	f.Fuzz(func(t *testing.T, text string) {
		if len(text) > MaxSecret/8 {
			return
		}
		for how, saved := range textfiletest.OnWindows(text) {
			require.NoError(t, os.WriteFile(path, saved, 0o600))
			read, err := ReadText(path)
			require.NoError(t, err, how)
			require.Equal(t, text, string(read), how)
			small, err := ReadShortText(path)
			require.Equal(t, strings.TrimSpace(text), small, how)
			require.Equal(t, small == "", err != nil, how)
		}
	})
}
