//go:build deploy

package deploy

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/testbed"
)

// These are EXT4_IOC_SHUTDOWN and EXT4_GOING_FLAGS_NOLOGFLUSH: the filesystem stops dead, and
// all that was not on its device is lost.
const (
	shutDownFilesystem = 0x8004587d
	withoutFlushing    = 2
)

func TestSessionsComeBackAfterAPowerCut(t *testing.T) {
	s, err := stack.New(stack.Options{Settings: map[string]any{"node.pool_size": 0}})
	require.NoError(t, err)
	device := filepath.Join(t.TempDir(), "disk")
	testbed.Run(t, "mkfs.ext4", "-q", device, "30G")
	require.NoError(t, os.Mkdir(s.DataDir, 0o755))
	testbed.Run(t, "mount", "-o", "loop", device, s.DataDir)
	mountpoint := s.DataDir
	s.DataDir = filepath.Join(mountpoint, "data")
	t.Cleanup(func() {
		assert.NoError(t, s.Down("--force"))
		testbed.Run(t, "umount", mountpoint)
		assert.NoError(t, s.Close())
	})
	require.NoError(t, s.Up())
	running, remembersRunning := startMemoryProbe(t, s)
	suspended, remembersSuspended := startMemoryProbe(t, s)
	must(t, s, "exec", running, "--", "sh", "-c", "echo kept >note")
	must(t, s, "snapshot", "--full", running)
	must(t, s, "suspend", suspended)
	sandboxes, err := s.Sandboxes()
	require.NoError(t, err)
	unsynced := filepath.Join(mountpoint, "unsynced")
	require.NoError(t, os.WriteFile(unsynced, []byte("lost"), 0o600))

	disk, err := os.Open(mountpoint)
	require.NoError(t, err)
	supervisor, err := s.PID(t.Context(), "supervisor")
	require.NoError(t, err)
	require.NoError(t, unix.IoctlSetPointerInt(int(disk.Fd()), shutDownFilesystem, withoutFlushing))
	require.NoError(t, disk.Close())
	require.NoError(t, syscall.Kill(supervisor, syscall.SIGKILL))
	for _, sandbox := range sandboxes {
		for _, pid := range sandbox.PIDs {
			_ = syscall.Kill(pid, syscall.SIGKILL)
		}
	}
	// Remove the state that a real power cut would have cleared from the kernel.
	testbed.Run(t, "sh", "-ec", `
		for try in $(seq 100); do
			findmnt -rno TARGET | grep "^$0/" | sort -r | xargs -r umount && umount "$1" && break
			sleep .2
		done
		rm -rf "$0"
		for group in /sys/fs/cgroup/$3 /sys/fs/cgroup/*/$3; do [ ! -e $group ] || find $group -depth -type d -delete; done
		mount -o loop "$2" "$1"`, filepath.Dir(s.Config.Node.RunDir), mountpoint, device, s.Config.Node.Cgroup)
	lost, _ := os.ReadFile(unsynced)
	require.Empty(t, lost, "the cut has lost nothing, and so shows nothing")

	require.NoError(t, s.Up())
	// Nothing can tell whether it had written anything after its last snapshot.
	_, err = s.Coppice(t.Context(), "exec", running, "--", "true")
	require.ErrorContains(t, err, "work was lost")
	remembersRunning()
	remembersSuspended()
	assert.Equal(t, "kept", must(t, s, "exec", running, "--", "cat", "note"))
	assert.Contains(t, must(t, s, "events", running), "recovered")
}
