package runtimes

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheLimitsOfABuild(t *testing.T) {
	visit := func(count int, size int64) error {
		path, paths := filepath.Join(t.TempDir(), "sparse"), map[string]string{}
		require.NoError(t, os.WriteFile(path, nil, 0o600))
		require.NoError(t, os.Truncate(path, size))
		for i := range count {
			paths[fmt.Sprint(i)] = path
		}
		return installedFiles(paths).each(func(string, io.Reader) error { return nil })
	}
	assert.NoError(t, visit(64, 2*units.GiB/64))
	assert.ErrorContains(t, visit(65, 0), "more than 64")
	assert.ErrorContains(t, visit(1, 2*units.GiB+1), "more than 2GiB")
}
