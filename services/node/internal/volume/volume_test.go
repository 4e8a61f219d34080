package volume

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOpenRefusesNewerLayoutAndChangesNothing(t *testing.T) {
	v, err := Open(t.TempDir(), nil, 0)
	require.NoError(t, err)
	require.NoError(t, os.Mkdir(v.path("staging", "theirs"), 0o700))
	require.NoError(t, os.Remove(v.path("layout")))
	require.NoError(t, os.Symlink("2", v.path("layout")))
	_, err = Open(v.root, nil, 0)
	require.ErrorContains(t, err, `has layout "2", and this Coppice reads 1`)
	require.DirExists(t, v.path("staging", "theirs"))
}
