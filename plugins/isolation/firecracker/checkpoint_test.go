package main

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/testbed"
	"github.com/coppice/coppice/plugins/isolation/firecracker/vmm"
	"github.com/coppice/coppice/plugins/isolation/firecracker/vmm/vmmtest"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"

	"github.com/coppice/coppice/plugins/isolation/outlive"
)

// The fake guest's memory has one byte for each page.
func TestCheckpointsWriteDirtyPagesUnlessOneWasLost(t *testing.T) {
	ctx, volume, server := t.Context(), testbed.Btrfs(t, "1G"), vmmtest.New(t)
	newDir := func() string {
		dir, err := os.MkdirTemp(volume, "")
		require.NoError(t, err)
		return dir
	}
	s, restored := sandbox{dir: newDir()}, newDir()
	memory, dirty := []byte("abcd"), map[int64]bool{}
	require.NoError(t, errors.Join(
		os.WriteFile(filepath.Join(restored, memoryFile), memory, 0o640), os.WriteFile(filepath.Join(restored, stateFile), nil, 0o640),
		os.WriteFile(s.path(memoryFile), nil, 0o600), os.WriteFile(s.path(stateFile), []byte("state"), 0o600), outlive.Save(s.path(infoFile), checkpointInfo{}),
	))
	_, err := restoreFiles(s, &isolationv1.StartRequest{CheckpointDir: restored})
	require.NoError(t, err)
	require.NoError(t, server.Load(ctx, vmm.Snapshot{}, "tap0"))
	// The file is bind-mounted in the jail, so its inode must not change.
	mounted, err := os.OpenFile(s.path(memoryFile), os.O_WRONLY, 0)
	require.NoError(t, err)
	defer mounted.Close()

	var kinds []string
	var failure error
	server.OnSave = func(kind string) error {
		kinds = append(kinds, kind)
		defer clear(dirty)
		for page := range int64(len(memory)) {
			if failure == nil && (kind == "Full" || dirty[page]) {
				_, failure = mounted.WriteAt(memory[page:page+1], page)
			}
		}
		return failure
	}
	want := map[string]string{restored: "abcd"}
	changeAndSave := func(page int64, dir string) error {
		memory[page], dirty[page] = 'X', true
		err := s.checkpoint(ctx, server.Client, dir)
		if err == nil {
			want[dir] = string(memory)
		}
		return err
	}

	require.NoError(t, changeAndSave(0, newDir()))
	failure = errors.New("No space left on device (os error 28)")
	require.Equal(t, codes.ResourceExhausted, status.Code(changeAndSave(1, newDir())))
	failure = nil
	require.NoError(t, changeAndSave(2, newDir()))
	require.Error(t, changeAndSave(3, filepath.Join(volume, "missing")))
	require.NoError(t, changeAndSave(0, newDir()))
	assert.Equal(t, []string{"Diff", "Diff", "Full", "Diff", "Diff"}, kinds)
	for dir, content := range want {
		saved, err := os.ReadFile(filepath.Join(dir, memoryFile))
		require.NoError(t, err)
		assert.Equal(t, content, string(saved))
	}

	require.NoError(t, server.Run(ctx))
	assert.Equal(t, codes.FailedPrecondition, status.Code(changeAndSave(0, newDir())))
}

func TestCheckpointRequiresMatchingHost(t *testing.T) {
	s, size := sandbox{dir: t.TempDir()}, &isolationv1.Resources{Cpus: 1, MemoryBytes: 1 << 30}
	on := func(cpu string) checkpointInfo {
		return newCheckpointInfo(&installation{compatibility: map[string]string{"cpu": cpu}}, size)
	}
	require.NoError(t, outlive.Save(s.path(infoFile), on("first")))
	require.NoError(t, on("first").checkMatches(s.dir))
	err := on("second").checkMatches(s.dir)
	assert.Equal(t, codes.FailedPrecondition, status.Code(err))
	assert.Regexp(t, "cpu:first.*cpu:second", err)
}
