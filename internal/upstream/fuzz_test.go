package upstream

import (
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzNormalisePath(f *testing.F) {
	for _, raw := range []string{"/a/./b/../%63//", "/a/%2e%2E/b", "/a%2f..%2fb", "/a/..;x/b", "/\u00e9 %zz", "/%252e?#"} {
		f.Add(raw)
	}
	f.Fuzz(func(t *testing.T, raw string) {
		clean, err := NormalisePath(raw)
		if err != nil {
			return
		}
		again, err := NormalisePath(clean)
		require.NoError(t, err)
		require.Equal(t, clean, again)
		parsed, err := url.ParseRequestURI(clean)
		require.NoError(t, err)
		require.Equal(t, clean, parsed.EscapedPath(), "it is sent as it was judged")
		require.False(t, slices.Contains(strings.Split(strings.ReplaceAll(parsed.Path, `\`, "/"), "/"), ".."))
	})
}
