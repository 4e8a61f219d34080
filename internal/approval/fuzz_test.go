package approval

import (
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/placeholder"
)

func FuzzAddDetail(f *testing.F) {
	f.Add("curl -H 'Authorization: Bearer ", "' https://ann:pw@a.test\n\xff")
	f.Add(strings.Repeat("\u00e9", maxLine/2-10), "--token x")
	secret := placeholder.For("lineage", "TOKEN")
	f.Fuzz(func(t *testing.T, before, after string) {
		ask := NewRequest("claim")
		ask.AddDetail("body", before+secret+after)
		line, detail := OneLine(before+secret+after), ask.Request.GetDetails()[0].GetText()
		require.NotContains(t, line, "\n")
		require.LessOrEqual(t, len(line), 2*maxLine+len("..."))
		require.LessOrEqual(t, len(detail), maxDetail)
		require.True(t, utf8.ValidString(line) && utf8.ValidString(detail))
		require.NotContains(t, line+" "+detail, secret)
	})
}
