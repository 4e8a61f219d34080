//go:build long

package image

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheLimitOfAnImagesEntries(t *testing.T) {
	root, err := os.OpenRoot(t.TempDir())
	require.NoError(t, err)
	defer root.Close()
	for i := range 1024 {
		require.NoError(t, root.WriteFile(fmt.Sprint(i), nil, 0o600))
	}
	assert.NoError(t, scanDir(root, &manifest{}))
	require.NoError(t, root.Mkdir("more", 0o700))
	assert.ErrorContains(t, scanDir(root, &manifest{}), "at most 1,024")
}
