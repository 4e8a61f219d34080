package e2e

import (
	"os"
	"testing"
	"time"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/testbed"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// fill uses up the volume's free space, except for spare bytes, until the returned function is called.
func (r *rig) fill(spare int64) (free func()) {
	// What was deleted earlier must not come free later.
	for _, what := range []string{"filesystem", "subvolume", "filesystem"} {
		testbed.Run(r.t, "btrfs", what, "sync", r.Volume())
	}
	ballast, err := os.Create(r.Volume("ballast"))
	require.NoError(r.t, err)
	defer ballast.Close()
	var size int64
	hasRoom := func(piece int64) bool {
		var stat unix.Statfs_t
		require.NoError(r.t, unix.Fstatfs(int(ballast.Fd()), &stat))
		return spare == 0 || int64(stat.Bavail)*stat.Bsize-piece >= spare
	}
	// A sync can free what btrfs had set aside.
	for range 3 {
		for piece := int64(256 * units.MiB); piece >= 64*units.KiB; piece /= 4 {
			for hasRoom(piece) && unix.Fallocate(int(ballast.Fd()), 0, size, piece) == nil {
				size += piece
			}
		}
		unix.Syncfs(int(ballast.Fd())) //nolint:errcheck // a full disk may say so again
	}
	free = func() {
		assert.NoError(r.t, os.RemoveAll(ballast.Name()))
		if dir, err := os.Open(r.Volume()); assert.NoError(r.t, err) {
			_ = unix.Syncfs(int(dir.Fd()))
			_ = dir.Close()
		}
	}
	r.t.Cleanup(free)
	return free
}

func TestBadInputAFullDataDisk(t *testing.T) {
	t.Parallel()
	const reserve = 512 * units.MiB
	r := private(t, stack.Options{
		Flags: []string{"--volume-size", "3GiB"},
		Settings: map[string]any{
			"node.pool_size": 0, "node.min_free_disk": reserve, "scheduler.default_size.disk": "2GiB",
		},
	})
	s := r.create()
	token := s.mark()
	s.sh("sync")
	const advice = "disk is full.*delete"

	// Above the floor, at which a session that had just written would be paused.
	free := r.fill(reserve * 7 / 8)
	refused(t, errorOf(r.Snapshots.CreateSnapshot(r.ctx, &v1.CreateSnapshotRequest{Session: s.id, Kind: full})), codes.ResourceExhausted, advice)
	refused(t, errorOf(r.Sessions.ForkSession(r.ctx, &v1.ForkSessionRequest{Session: s.id})), codes.ResourceExhausted, advice)
	// A new size needs a disk of its own.
	refused(t, errorOf(r.Sessions.CreateSession(r.ctx, &v1.CreateSessionRequest{Size: &v1.Size{MemoryBytes: 256 * units.MiB}})), codes.ResourceExhausted, advice)
	assert.Equal(t, []string{s.id}, idsOf(r.sessions(nil)))
	assert.Empty(t, s.snapshots())
	s.suspend() // This is what the reserve is for.
	free()

	// Without a reserve, writes really fail.
	require.NoError(t, r.Down())
	r.Settings["node.min_free_disk"] = 0
	require.NoError(t, r.Up())
	s.requireMark(token)
	s.sh("sync")
	free = r.fill(0)
	// Only one step is tried, since its failure frees what btrfs had set aside.
	refused(t, errorOf(r.Sessions.SuspendSession(r.ctx, &v1.SuspendSessionRequest{Session: s.id})), codes.ResourceExhausted, advice)
	assert.Equal(t, running, s.get().GetState())
	s.requireMark(token)

	free()
	// btrfs frees space asynchronously.
	r.eventually(func(c *assert.CollectT) {
		assert.NoError(c, errorOf(r.Snapshots.CreateSnapshot(r.ctx, &v1.CreateSnapshotRequest{Session: s.id, Kind: full})))
	})
	s.fork(1)[0].requireMark(token)
}

func TestPromise11AGuestThatWouldFillTheVolumeIsPausedFirst(t *testing.T) {
	t.Parallel()
	r := private(t, stack.Options{
		Flags:    []string{"--volume-size", "3GiB"},
		Settings: map[string]any{"node.pool_size": 0, "scheduler.default_size.memory": "2GiB"},
	})
	neighbour, hog := r.create(), r.create()
	writer, err := r.Run(r.ctx, hog.id, &v1.Command{Args: []string{"dd", "if=/dev/zero", "of=zeros", "bs=1M"}}, client.Streams{})
	require.Equal(t, codes.ResourceExhausted, status.Code(err), err)
	assert.Equal(t, paused, hog.get().GetState())
	assert.Contains(t, hog.get().GetStateReason(), "disk is full")

	neighbour.sh("head -c 8M /dev/urandom >kept && sync kept && cat kept >/dev/null")
	neighbour.suspend()
	require.NoError(t, errorOf(r.Processes.SignalProcess(r.ctx, &v1.SignalProcessRequest{Session: hog.id, ProcessId: writer.Process.GetId()})))
	require.NoError(t, errorOf(r.Files.RemoveFile(r.ctx, &v1.RemoveFileRequest{Session: hog.id, Location: &v1.Location{Path: "zeros"}})))
	r.awaitReadyNode()
	neighbour.sh("test $(stat -c %s kept) = 8388608")

	large := &v1.CreateSessionRequest{Size: &v1.Size{DiskBytes: 5 * units.GiB}}
	refused(t, errorOf(r.Sessions.CreateSession(r.ctx, large)), codes.ResourceExhausted, "disk")
	r.cli("volume", "grow", "6GiB")
	r.eventually(func(c *assert.CollectT) { assert.NoError(c, errorOf(r.Sessions.CreateSession(r.ctx, large))) })
}

func TestAsTheVolumeFillsHistoryThinsAndThenOverwritersArePaused(t *testing.T) {
	t.Parallel()
	const reserve = 512 * units.MiB
	r := private(t, stack.Options{
		Flags:    []string{"--volume-size", "3GiB"},
		Settings: map[string]any{"node.pool_size": 0, "node.min_free_disk": reserve, "scheduler.default_size": map[string]any{"disk": "2GiB", "memory": "128MiB"}},
	})
	s := r.createBy("--disk-every", "never", "--full-every", "never")
	s.sh("dd if=/dev/zero of=data bs=1M count=450")
	named := s.snapshot(disk)
	r.cli("update", s.id, "--disk-every", "1s")
	for range 4 {
		before := time.Now()
		s.sh("date +%N >file")
		s.awaitTickAfter(disk, before)
	}
	r.cli("update", s.id, "--disk-every", "never")
	require.Greater(t, len(s.ticks(disk)), 3)

	r.fill(reserve - 32*units.MiB)
	r.eventually(func(c *assert.CollectT) {
		assert.Len(c, s.ticks(disk), 1, "only the head is needed")
	})
	assert.Equal(t, named, s.snapshots()[0].GetId())

	// This makes the disk no larger, but the named snapshot holds the old blocks.
	_, err := r.Run(r.ctx, s.id, bash("while dd if=/dev/zero of=data bs=1M count=450 conv=notrunc oflag=dsync; do sleep 1; done"), client.Streams{})
	refused(t, err, codes.ResourceExhausted, "disk is full")
	assert.Equal(t, paused, s.get().GetState())
}
