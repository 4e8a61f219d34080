//go:build long

package e2e

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/testbed"
)

func TestAnOutsidersStoragePluginNeedsOnlySettings(t *testing.T) {
	t.Parallel()
	folder := t.TempDir()
	program := filepath.Join(folder, "coppice-storage-redis")
	testbed.Run(t, "go", "build", "-C", filepath.Join(stack.Checkout(), "examples", "storage-plugin"), "-o", program)
	content, err := os.ReadFile(program)
	require.NoError(t, err)
	server := testbed.StartRedis(t).Settings().URL
	r := private(t, stack.Options{Settings: map[string]any{
		"plugin_dir": folder, "plugins.storage-redis.sha256": fmt.Sprintf("%x", sha256.Sum256(content)), "node.pool_size": 0,
		"snapshotter.storage": map[string]any{"name": "redis", "settings": map[string]any{"url": server}},
	}})
	s := r.create()
	token := s.mark()
	s.suspend()
	require.NoError(t, os.RemoveAll(r.Volume("snapshots", s.id)))
	s.requireMark(token)
	require.Contains(t, testbed.Run(t, "redis-cli", "-u", server, "zrange", ".index", "0", "-1"), s.id)
}
