package stack

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/moby/sys/mountinfo"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/testbed"
)

const patience = time.Minute

// rig drives a real stack through bin/coppice.
type rig struct {
	*stack
	t *testing.T
}

// newRig picks a data directory that is closed to others, has spaces, and is too
// long for a socket's path.
func newRig(t *testing.T) rig {
	t.Parallel()
	closed := testbed.Dir(t)
	s, err := open(filepath.Join(closed, strings.Repeat("long name ", 12)+"d"), io.Discard, io.Discard)
	require.NoError(t, err)
	s.self = testbed.Bin(t, "coppice")
	r := rig{s, t}
	t.Cleanup(func() { r.must("down", "--force") })
	return r
}

func (r rig) command(args ...string) *exec.Cmd {
	cmd := exec.Command(r.self, args...)
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "COPPICE_DATA_DIR=" + r.dataDir, "SUDO_UID=4242", "SUDO_GID=4242"}
	return cmd
}

// must returns a command's standard output.
func (r rig) must(args ...string) string {
	r.t.Helper()
	var stderr strings.Builder
	cmd := r.command(args...)
	cmd.Stderr = &stderr
	stdout, err := cmd.Output()
	require.NoError(r.t, err, "coppice %v: %s%s", args, stdout, &stderr)
	return strings.TrimSpace(string(stdout))
}

// refused returns what a failing command said.
func (r rig) refused(args ...string) string {
	r.t.Helper()
	output, err := r.command(args...).CombinedOutput()
	require.Error(r.t, err, "coppice %v: %s", args, output)
	return string(output)
}

// upArgs starts a small stack, with more settings for its node.
func (r rig) upArgs(nodeSettings string, args ...string) []string {
	file := filepath.Join(r.t.TempDir(), "config.yaml")
	require.NoError(r.t, os.WriteFile(file, []byte("node: {pool_size: 1, "+nodeSettings+"}"), 0o600))
	return append([]string{"up", "--listen", "127.0.0.1:0", "--config", file}, args...)
}

func (r rig) pid(name string) int {
	text, _ := os.ReadFile(r.data("run", name+".pid"))
	pid, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return pid
}

func (r rig) kill(name string) {
	pid := r.pid(name)
	require.Positive(r.t, pid)
	require.NoError(r.t, syscall.Kill(pid, syscall.SIGKILL))
	require.Eventually(r.t, func() bool { return !alive(pid) }, patience, time.Millisecond)
}

func alive(pid int) bool { return exists(fmt.Sprintf("/proc/%d/exe", pid)) }

// remembering makes a session with a process that lives only in its memory, and
// returns the check that it still does.
func (r rig) remembering() (check func()) {
	id := r.must("create")
	r.must("exec", "-d", id, "--", "sleep", "12345")
	return func() {
		r.t.Helper()
		require.Equal(r.t, "1", r.must("exec", id, "--", "pgrep", "-cfx", "sleep 12345"))
	}
}

func (r rig) requireNothingLeft() {
	r.t.Helper()
	require.NoDirExists(r.t, r.runtimeDir)
	found, err := mountinfo.GetMounts(mountinfo.PrefixFilter(r.runtimeDir))
	require.NoError(r.t, err)
	require.Empty(r.t, found)
	// A sandbox that another test is starting holds a copy of every mount for a moment.
	require.Eventually(r.t, func() bool {
		return testbed.Run(r.t, "losetup", "--associated", r.data("volume.btrfs")) == ""
	}, patience, pollTime)

	hash := filepath.Base(r.runtimeDir)
	for _, pattern := range []string{"/sys/fs/cgroup/*" + hash, "/sys/fs/cgroup/*/*" + hash} {
		groups, _ := filepath.Glob(pattern)
		require.Empty(r.t, groups)
	}
	commands, _ := filepath.Glob("/proc/*/cmdline")
	for _, path := range commands {
		command, _ := os.ReadFile(path)
		require.NotContains(r.t, string(command), hash)
		require.NotContains(r.t, string(command), r.dataDir)
	}
}
