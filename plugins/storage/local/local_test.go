package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/testbed"
	"github.com/coppice/coppice/plugins/storage"
	"github.com/coppice/coppice/plugins/storage/storagetest"
)

func TestConformance(t *testing.T) {
	storagetest.Run(t, storagetest.Plugin{
		Path:     testbed.Bin(t, "coppice-storage-local"),
		Settings: func(t *testing.T) map[string]any { return map[string]any{"dir": filepath.Join(t.TempDir(), "bucket")} },
	})
}

func TestStartRemovesOnlyWhatDeadWritersLeft(t *testing.T) {
	setup := storage.Setup{StateDir: t.TempDir(), SettingsJSON: []byte("null")}
	first := &store{}
	require.NoError(t, first.Configure(t.Context(), setup))
	live, err := first.createIncoming()
	require.NoError(t, err)
	defer live.Close()
	dead := filepath.Join(setup.StateDir, incomingName, "dead")
	require.NoError(t, os.WriteFile(dead, nil, 0o600))

	require.NoError(t, (&store{}).Configure(t.Context(), setup))
	require.FileExists(t, live.Name())
	require.NoFileExists(t, dead)
}
