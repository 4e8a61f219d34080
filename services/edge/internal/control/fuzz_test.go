//go:build long

package control

import (
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// E2B's SDKs escape a label, and then the query that holds it.
func FuzzMetadata(f *testing.F) {
	f.Add("a b", "c+d=e&%41")
	f.Fuzz(func(t *testing.T, key, value string) {
		labels, err := parseMetadata(url.Values{url.PathEscape(key): {url.PathEscape(value)}}.Encode())
		require.NoError(t, err)
		require.Equal(t, map[string]string{key: value}, labels)
	})
}

// Starting from any accepted token, the pages hold each remaining item once, in order.
func FuzzPages(f *testing.F) {
	f.Add("c a d b e", "2", "", true)
	f.Add("c a d b e", "", "Yw", false)
	f.Add("a", "-1", "=", false)
	f.Fuzz(func(t *testing.T, words, limit, token string, ascending bool) {
		items := slices.Compact(slices.Sorted(strings.FieldsSeq(words)))
		seen, fromStart := []string{}, token == ""
		for {
			r := &http.Request{URL: &url.URL{RawQuery: url.Values{"limit": {limit}, "nextToken": {token}}.Encode()}}
			got, err := page(r, items, ascending, func(item string) string { return item })
			if err != nil {
				require.Empty(t, seen)
				return
			}
			require.LessOrEqual(t, len(got.body.([]string)), maxPage)
			seen = append(seen, got.body.([]string)...)
			require.LessOrEqual(t, len(seen), len(items))
			if token = got.nextPage; token == "" {
				break
			}
		}
		if !ascending {
			slices.Reverse(items)
		}
		require.True(t, slices.Equal(items[len(items)-len(seen):], seen))
		require.True(t, !fromStart || len(seen) == len(items))
	})
}
