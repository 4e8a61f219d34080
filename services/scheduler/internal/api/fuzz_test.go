package api

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Paging from any token returns each later item exactly once.
func FuzzPages(f *testing.F) {
	f.Add("c a d b e", uint32(2), "")
	f.Add("c a d b e", uint32(0), "bb")
	f.Fuzz(func(t *testing.T, words string, size uint32, token string) {
		items := slices.Compact(slices.Sorted(strings.FieldsSeq(words)))
		start, _ := slices.BinarySearch(items, token+"\x00")
		rest := items[start:]
		for req := (&coppicev1.ListKeysRequest{PageSize: size, PageToken: token}); ; {
			page, next := pageOf(req, slices.Clone(items), func(item string) string { return item })
			require.True(t, slices.Equal(rest[:min(len(rest), pageSize(req))], page))
			rest, req.PageToken = rest[len(page):], next
			require.Equal(t, len(rest) == 0, next == "")
			if next == "" {
				return
			}
		}
	})
}
