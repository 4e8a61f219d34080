package main

import (
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/testbed"
	"github.com/coppice/coppice/plugins/isolation/firecracker/vmm"
	"github.com/coppice/coppice/plugins/isolation/firecracker/vmm/vmmtest"
	"github.com/coppice/coppice/plugins/isolation/outlive"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

// The programs are shell scripts, and the VM is vmmtest's fake.
func TestCheckpointRestoresOnlyOnItsOwnBuild(t *testing.T) {
	ctx, volume, installed := t.Context(), testbed.Btrfs(t, "1G"), t.TempDir()
	install := func(version string) {
		require.NoError(t, errors.Join(
			os.WriteFile(filepath.Join(installed, "fc"), []byte("#!/bin/sh\necho Firecracker v"+version), 0o755),
			os.WriteFile(filepath.Join(installed, "jail"), []byte("#!/bin/sh\necho jailer "+version+" runs $4; exit 1"), 0o755)))
	}
	install("1.15.1")
	d, err := newDriver(t, map[string]any{"firecracker": filepath.Join(installed, "fc"), "jailer": filepath.Join(installed, "jail"), "kernel": "/missing"})
	require.NoError(t, err)
	described, err := d.Describe(ctx, nil)
	require.NoError(t, err)
	files, kept := described.GetRuntime().GetFiles(), t.TempDir()
	require.Equal(t, []string{"firecracker", "jailer"}, slices.Sorted(maps.Keys(files)))
	assert.Equal(t, "v1.15.1", described.GetRuntime().GetVersion())
	for name, path := range files {
		testbed.Run(t, "cp", path, filepath.Join(kept, name))
	}
	install("1.15.20")

	old, err := d.findInstallation(kept)
	require.NoError(t, err)
	assert.Equal(t, described.GetCompatibility(), old.compatibility)
	s, saved, server := sandbox{dir: volume}, filepath.Join(volume, "checkpoint"), vmmtest.New(t)
	size := &isolationv1.Resources{Cpus: 1, MemoryBytes: 1 << 20}
	require.NoError(t, errors.Join(
		os.Mkdir(saved, 0o700), os.WriteFile(s.path(memoryFile), nil, 0o600), os.WriteFile(s.path(stateFile), nil, 0o600),
		outlive.Save(s.path(infoFile), newCheckpointInfo(old, size)), server.Load(ctx, vmm.Snapshot{}, "tap0")))
	require.NoError(t, s.checkpoint(ctx, server.Client, saved))

	restore := func(runtimeDir string) error {
		s := sandbox{id: "restored", dir: filepath.Join(volume, "restored")}
		require.NoError(t, errors.Join(os.RemoveAll(s.dir), os.Mkdir(s.dir, 0o700)))
		defer d.consoles.close(s.id)
		_, err := d.prepare(ctx, s, &isolationv1.StartRequest{DiskPath: filepath.Join(volume, stateFile), Resources: size, CheckpointDir: saved, RuntimeDir: runtimeDir})
		require.Error(t, err)
		return d.withExitMessage(s, err)
	}
	assert.Equal(t, codes.FailedPrecondition, status.Code(restore("")))
	assert.ErrorContains(t, restore(kept), "jailer 1.15.1 runs "+filepath.Join(kept, "firecracker"))
}
