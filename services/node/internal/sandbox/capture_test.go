package sandbox_test

import (
	"bytes"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/services/node/internal/fake"
	"github.com/coppice/coppice/services/node/internal/volume"
)

func TestDiskSnapshotHasUnsyncedWritesAndDoesNotPause(t *testing.T) {
	f := newFixture(t)
	require.NoError(t, f.write("before"))
	snapshot := f.Block(fake.SnapshotSubvolume)
	capture := fake.Go(func() error { return f.capture("a", false) })
	snapshot.Wait()
	require.NoError(t, f.write("during"))
	assert.False(t, f.snapshot("a").Exists(), "an incomplete snapshot must not be visible")
	snapshot.Release()
	require.NoError(t, capture())
	assert.Equal(t, "before", f.DiskText(f.snapshot("a")))
	assert.NoDirExists(t, f.snapshot("a").Memory())
}

func TestFullSnapshotHasMemoryDiskAndRuntime(t *testing.T) {
	f := newFixture(t)
	require.NoError(t, f.write("text"))
	info := f.mustCapture("a", true)
	assert.Equal(t, "text", f.DiskText(f.snapshot("a")))
	assert.Equal(t, "text", f.MemoryText(f.snapshot("a")))
	assert.DirExists(t, f.snapshot("a").Runtime())
	assert.Equal(t, f.host.Driver.Host.Key, info.GetCompatibility())
	assert.Positive(t, info.GetPause().AsDuration())
	assert.True(t, f.guest.Running())
}

func TestFullSnapshotHasWhatTheCheckpointWroteToTheDisk(t *testing.T) {
	f := newFixture(t)
	require.NoError(t, f.write("early"))
	checkpoint := f.Block(fake.Checkpoint)
	capture := fake.Go(func() error { return f.capture("a", true) })
	checkpoint.Wait()
	fake.Eventually(t, "the disk is snapshotted during the checkpoint", func() bool { return len(f.StagedDisks()) > 0 })
	f.guest.WriteToHost("late")
	checkpoint.Release()
	require.NoError(t, capture())
	assert.Equal(t, "late", f.DiskText(f.snapshot("a")))
}

func TestSnapshotOfAPausedSandboxLeavesItPaused(t *testing.T) {
	forBothKinds(t, func(t *testing.T, full bool) {
		f := newFixture(t)
		require.NoError(t, f.write("text"))
		require.NoError(t, f.pause(1))
		f.mustCapture("a", full)
		assert.Equal(t, "text", f.DiskText(f.snapshot("a")))
		assert.True(t, f.guest.Frozen())
		assert.True(t, f.sb.Status().GetSaved())

		require.NoError(t, f.resume(2))
		assert.False(t, f.sb.Status().GetSaved())
	})
}

func TestConcurrentCapturesOfOneSnapshotTakeItOnce(t *testing.T) {
	f := newFixture(t)
	f.Fail(fake.Checkpoint, nil, errInjected)
	var calls sync.WaitGroup
	for range 8 {
		calls.Go(func() { assert.NoError(t, f.capture("a", true)) })
	}
	calls.Wait()
}

func TestFailedSnapshotLeavesNoTrace(t *testing.T) {
	for name, c := range map[string]struct {
		full bool
		op   fake.Op
		errs []error
	}{
		"disk/flush":             {false, fake.FlushDisk, []error{errInjected}},
		"disk/snapshot":          {false, fake.SnapshotSubvolume, []error{errInjected}},
		"full/flush":             {true, fake.FlushDisk, []error{errInjected}},
		"full/freeze":            {true, fake.Pause, []error{errInjected}},
		"full/checkpoint":        {true, fake.Checkpoint, []error{errInjected}},
		"full/flush when frozen": {true, fake.FlushDisk, []error{nil, errInjected}},
		"full/last flush":        {true, fake.FlushDisk, []error{nil, nil, errInjected}},
		"full/snapshot":          {true, fake.SnapshotSubvolume, []error{errInjected}},
		"full/runtime":           {true, fake.Reflink, []error{errInjected}},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			require.NoError(t, f.write("text"))
			f.Fail(c.op, c.errs...)
			require.ErrorContains(t, f.capture("a", c.full), "injected failure")
			assert.False(t, f.snapshot("a").Exists())
			assert.NotContains(t, f.Resources(), "staging directory")
			assert.Equal(t, running, f.sb.State())
			assert.True(t, f.guest.Running())
			changes, err := f.sb.Changes()
			require.NoError(t, err)
			assert.True(t, changes.GetDiskChanged(), "a failed snapshot must not count as the last one")

			f.mustCapture("a", c.full)
			assert.Equal(t, "text", f.DiskText(f.snapshot("a")))
		})
	}
}

func TestSnapshotOnAFullVolumeSaysSo(t *testing.T) {
	f := newFixture(t)
	f.Fail(fake.SnapshotSubvolume, os.NewSyscallError("ioctl", syscall.ENOSPC))
	err := f.capture("a", false)
	requireCode(t, codes.ResourceExhausted, err)
	assert.ErrorContains(t, err, "data disk is full")
}

func TestFailedThawAfterASnapshotIsRecordedAsAPause(t *testing.T) {
	f := newFixture(t)
	f.Fail(fake.Resume, errInjected)
	f.mustCapture("a", true)
	assert.Equal(t, paused, f.sb.State())
	assert.Contains(t, f.sb.Status().GetReason(), "could not be resumed")
	require.NoError(t, f.resume(1))
	assert.True(t, f.guest.Running())
}

func TestDiskFallback(t *testing.T) {
	for name, c := range map[string]struct {
		sabotage    func(*fixture)
		wantReason  string
		wantRunning bool
	}{
		"one failure is retried":   {func(f *fixture) { f.Fail(fake.Checkpoint, errInjected) }, "", true},
		"checkpoint keeps failing": {func(f *fixture) { f.Fail(fake.Checkpoint, errInjected, errInjected) }, "injected failure", true},
		"freeze keeps failing":     {func(f *fixture) { f.Fail(fake.Pause, errInjected, errInjected) }, "injected failure", false},
		"guest objects":            {func(f *fixture) { f.guest.SetCheckpointObstacle("open\x1b\ndevice") }, "open device", true},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			require.NoError(t, f.write("text"))
			c.sabotage(f)
			info, reason, err := f.sb.CaptureWithFallback(t.Context(), f.snapshot("a"))
			require.NoError(t, err)
			assert.Equal(t, c.wantReason, reason)
			assert.Equal(t, c.wantReason == "", len(info.GetCompatibility()) > 0, "whether the snapshot has memory")
			assert.Equal(t, "text", f.DiskText(f.snapshot("a")))
			assert.Equal(t, c.wantRunning, f.guest.Running())
		})
	}
}

func TestUnreachableDriverDoesNotCostTheMemory(t *testing.T) {
	f := newFixture(t)
	f.Fail(fake.Checkpoint, status.Error(codes.Unavailable, "the plugin is restarting"))
	_, _, err := f.sb.CaptureWithFallback(t.Context(), f.snapshot("a"))
	requireCode(t, codes.Unavailable, err)
	assert.False(t, f.snapshot("a").Exists())
}

func TestFilesystemFailureEndsTheSandbox(t *testing.T) {
	f := newFixture(t)
	f.Fail(fake.Checkpoint, status.Error(codes.DataLoss, "I/O error"))
	require.Error(t, f.capture("a", true))
	f.awaitEnd()
	info := f.mustCapture("a", false)
	assert.True(t, info.GetDiskDamaged())
	assert.Empty(t, info.GetDiskId())
}

func TestChangesComparesWithTheLastSnapshot(t *testing.T) {
	f := newFixture(t)
	diskChanged := func() bool {
		changes, err := f.sb.Changes()
		require.NoError(t, err)
		return changes.GetDiskChanged()
	}
	assert.False(t, diskChanged())
	require.NoError(t, f.write("text"))
	assert.True(t, diskChanged())

	require.NoError(t, f.host.Volume.WithStagingDir(func(copied volume.Image) error {
		_, err := f.sb.CopyDisk(t.Context(), copied)
		assert.Equal(t, "text", f.DiskText(copied))
		return err
	}))
	assert.True(t, diskChanged(), "a copy is not a snapshot")

	first, second := f.mustCapture("a", false), f.mustCapture("b", false)
	assert.Equal(t, first.GetDiskId(), second.GetDiskId())
	assert.False(t, diskChanged())
	f.sb.ForgetSnapshots(f.snapshot("b"))
	assert.True(t, diskChanged())
}

func TestASnapshotThatHoldsDiscardedBlocksIsReplaced(t *testing.T) {
	f := newFixture(t)
	disks, err := filepath.Glob(f.host.Volume.Sandbox("*").Disk())
	require.NoError(t, err)
	require.Len(t, disks, 1)
	live := disks[0]
	require.NoError(t, os.WriteFile(live, bytes.Repeat([]byte("x"), 20<<20), 0o600))
	before := f.mustCapture("before the discard", false)
	// Like a discard, this frees blocks and leaves the driver's mark alone.
	require.NoError(t, os.Truncate(live, 0))

	changes, err := f.sb.Changes()
	require.NoError(t, err)
	assert.True(t, changes.GetDiskChanged())
	assert.Equal(t, before.GetDiskId(), changes.GetDiskId(), "no file has changed")

	f.mustCapture("after", false)
	changes, err = f.sb.Changes()
	require.NoError(t, err)
	assert.False(t, changes.GetDiskChanged())
}
