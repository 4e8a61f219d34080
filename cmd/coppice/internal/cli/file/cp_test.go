package file

import (
	"cmp"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestATimeKeepsItsColons(t *testing.T) {
	for _, point := range []string{"before", "10m ago", "9:05", "14:05:09", "2030-01-31 14:05", "2030-01-31T14:05:09.5+01:00"} {
		for _, path := range []string{"p/f", "/a:b", "~"} {
			assert.Equal(t, location{session: "box", path: path, point: &point}, parseLocation("box@"+point+":"+path))
		}
	}
}

func FuzzLocation(f *testing.F) {
	for _, arg := range []string{"box:", "box:a:b", "./a:b", "box@before:/etc/..", "box@12:30:a", "box@2030-01-30T14:05:07+02:00:/a", "box@12:30"} {
		f.Add(arg)
	}
	f.Fuzz(func(t *testing.T, arg string) {
		p := parseLocation(arg)
		require.True(t, filepath.IsLocal(p.name()) && !strings.Contains(p.name(), "/"), p.name())
		head := p.session
		if p.point != nil {
			head += "@" + *p.point
		}
		if rest, remote := strings.CutPrefix(arg, head+":"); p.session == "" {
			require.Equal(t, arg, p.path)
		} else {
			require.True(t, remote)
			require.Equal(t, cmp.Or(rest, "~"), p.path)
		}
	})
}
