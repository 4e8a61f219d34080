//go:build firecracker

package e2e

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/docker/go-units"
	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/e2e/stack"
)

// Emulation distorts time, but not these counts. docs/isolation.md publishes what they log.

// quiet is a session that takes no snapshots by itself, on a stack that runs nothing else.
func quiet(t *testing.T, flags ...string) session {
	r := private(t, stack.Options{Settings: map[string]any{"node.pool_size": 0, "node.memory_overcommit": 4, "node.cpu_overcommit": 32}})
	return r.createBy(append(flags, "--disk-every", "never", "--full-every", "never")...)
}

func (s session) monitor() procfs.Proc {
	pids := s.awaitSandboxes(1)[0].PIDs
	require.Len(s.t, pids, 1)
	process, err := procfs.NewProc(pids[0])
	require.NoError(s.t, err)
	return process
}

// memoryOf adds up proportional set sizes, so a page that several sessions map counts once.
func memoryOf(sessions ...session) (bytes float64) {
	for _, s := range sessions {
		mapped, err := s.monitor().ProcSMapsRollup()
		require.NoError(s.t, err)
		bytes += float64(mapped.Pss)
	}
	return bytes
}

func sizeOfTree(t *testing.T, root string) (bytes float64) {
	require.NoError(t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if info, statErr := os.Lstat(path); err == nil && statErr == nil && entry.Type().IsRegular() {
			bytes += float64(info.Size())
		}
		return err
	}))
	return bytes
}

func TestCountsOfALargeGuest(t *testing.T) {
	const forks, held, changed = 8, 768 * units.MiB, 10 * units.MiB
	s := quiet(t, "--memory", "1GiB")
	// Every page differs, so that no store can share them. At a signal, pages all over are rewritten.
	s.start(bash(fmt.Sprintf(`exec python3 -c '
import os, signal
memory, pages = bytearray(%d), %[1]d // 4096
for page in range(pages):
    memory[page * 4096:page * 4096 + 8] = page.to_bytes(8, "big")
def change(*_):
    for page in range(0, pages, pages // (%d // 4096)):
        memory[page * 4096:(page + 1) * 4096] = os.urandom(4096)
    open("changed", "w")
signal.signal(signal.SIGUSR1, change)
open("pid", "w").write(str(os.getpid()))
while True:
    signal.pause()'`, held, changed)))
	require.NoError(t, stack.Eventually(s.ctx, 10*time.Minute, func() error {
		return errorOf(s.Coppice(s.ctx, "exec", s.id, "--", "sh", "-c", "sleep 1; test -s pid"))
	}))
	s.storedSnapshot(full)

	s.sh("kill -USR1 $(cat pid); until [ -e changed ]; do sleep 0.1; done")
	written := func() float64 {
		io, err := s.monitor().IO()
		require.NoError(t, err)
		return float64(io.WChar)
	}
	bucket := s.Config.Snapshotter.StateDir
	wroteBefore, storedBefore := written(), sizeOfTree(t, bucket)
	s.storedSnapshot(full)
	wrote, stored := written()-wroteBefore, sizeOfTree(t, bucket)-storedBefore
	t.Logf("A full snapshot after %s changed: %s on the node, %s to the bucket", units.BytesSize(changed), units.BytesSize(wrote), units.BytesSize(stored))
	assert.InDelta(t, 25*units.MiB, wrote, 15*units.MiB, "from what changed up to 40 MiB")
	assert.InDelta(t, 25*units.MiB, stored, 15*units.MiB, "from what changed up to 40 MiB")

	alone, family := memoryOf(s), append(s.fork(forks), s)
	for _, member := range family {
		member.sh("kill -0 $(cat pid)")
	}
	time.Sleep(5 * time.Second)
	together := memoryOf(family...)
	t.Logf("Memory: %s alone, and %s with %d idle forks, which is %.2f times as much", units.BytesSize(alone), units.BytesSize(together), forks, together/alone)
	assert.Greater(t, alone, float64(held))
	assert.LessOrEqual(t, together/alone, 1.3)
}

func TestCountsOnTheWayToAFirstCommand(t *testing.T) {
	s := quiet(t)
	count := func(what string, start func() session) {
		unix.Sync()
		require.NoError(t, os.WriteFile("/proc/sys/vm/drop_caches", []byte("1"), 0))
		started := start()
		before, err := started.monitor().Stat()
		require.NoError(t, err)
		started.sh("true")
		stat, err := started.monitor().Stat()
		require.NoError(t, err)
		io, err := started.monitor().IO()
		require.NoError(t, err)
		t.Logf("%s, with nothing cached: %d major and %d minor faults, %d of them in the command, %s read, %d calls of read and write",
			what, stat.MajFlt, stat.MinFlt, stat.MinFlt-before.MinFlt, units.BytesSize(float64(io.ReadBytes)), io.SyscR+io.SyscW)
	}
	var fresh session
	count("A create", func() session { fresh = s.createBy("--disk-every", "never", "--full-every", "never"); return fresh })
	s.sh("true")
	count("A fork", func() session { return s.fork(1)[0] })
	s.suspend()
	count("A restore", func() session { s.restore(); return s })

	time.Sleep(5 * time.Second)
	mapped, err := fresh.monitor().ProcSMapsRollup()
	require.NoError(t, err)
	t.Logf("An idle session of 512 MiB: %s of its own, and %s that sessions of its template share",
		units.BytesSize(float64(mapped.PrivateDirty)), units.BytesSize(float64(mapped.Rss-mapped.PrivateDirty)))
	assert.Less(t, mapped.PrivateDirty, uint64(32*units.MiB))
}
