package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/plugins/storage/storagetest"
)

func TestConformance(t *testing.T) {
	program, socket := filepath.Join(t.TempDir(), "plugin"), filepath.Join(t.TempDir(), "redis")
	output, err := exec.Command("go", "build", "-o", program).CombinedOutput()
	require.NoError(t, err, "%s", output)
	server := exec.CommandContext(t.Context(), "redis-server", "--port", "0", "--unixsocket", socket, "--save", "")
	require.NoError(t, server.Start())
	t.Cleanup(func() { _ = server.Wait() })
	require.Eventually(t, func() bool { _, err := os.Stat(socket); return err == nil }, time.Minute, 10*time.Millisecond)

	var databases atomic.Int32
	storagetest.Run(t, storagetest.Plugin{Path: program, Settings: func(*testing.T) map[string]any {
		return map[string]any{"url": fmt.Sprintf("unix://%s?db=%d", socket, databases.Add(1))}
	}})
}
