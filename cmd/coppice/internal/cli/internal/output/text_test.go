package output

import (
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"github.com/stretchr/testify/require"
)

func FuzzEscape(f *testing.F) {
	f.Add("\x1b[2J\u009b\r\x9b\u202e'\\")
	f.Fuzz(func(t *testing.T, text string) {
		shown := Escape(text, "")
		require.True(t, utf8.ValidString(shown))
		require.False(t, strings.ContainsFunc(shown, unicode.IsControl))
	})
}
