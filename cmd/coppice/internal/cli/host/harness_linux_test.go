package host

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

	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/internal/testbed"
)

const timeout = time.Minute

// harness drives a real stack through bin/coppice.
type harness struct {
	*stack.Stack
	t *testing.T
}

// newHarness picks a data directory that is closed to other users, has spaces, and is too long
// for a socket's path.
func newHarness(t *testing.T) harness {
	t.Parallel()
	closed := testbed.Dir(t)
	s, err := stack.Open(filepath.Join(closed, strings.Repeat("long name ", 12)+"d"), io.Discard)
	require.NoError(t, err)
	s.Executable = testbed.Bin(t, "coppice")
	r := harness{s, t}
	t.Cleanup(func() { r.must("down", "--force") })
	return r
}

func (r harness) command(args ...string) *exec.Cmd {
	cmd := exec.Command(r.Executable, args...)
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "COPPICE_DATA_DIR=" + r.DataDir, "SUDO_UID=4242", "SUDO_GID=4242"}
	return cmd
}

// must runs a command that must succeed, and returns its standard output.
func (r harness) must(args ...string) string {
	r.t.Helper()
	var stderr strings.Builder
	cmd := r.command(args...)
	cmd.Stderr = &stderr
	stdout, err := cmd.Output()
	require.NoError(r.t, err, "coppice %v: %s%s", args, stdout, &stderr)
	return strings.TrimSpace(string(stdout))
}

// refused runs a command that must fail, and returns its output.
func (r harness) refused(args ...string) string {
	r.t.Helper()
	output, err := r.command(args...).CombinedOutput()
	require.Error(r.t, err, "coppice %v: %s", args, output)
	return string(output)
}

// upArgs returns the arguments that start a small stack, with more settings for its node.
func (r harness) upArgs(nodeSettings string, args ...string) []string {
	file := filepath.Join(r.t.TempDir(), "config.yaml")
	require.NoError(r.t, os.WriteFile(file, []byte("node: {pool_size: 1, "+nodeSettings+"}"), 0o600))
	return append([]string{"up", "--listen", "127.0.0.1:0", "--config", file}, args...)
}

func (r harness) pid(name string) int {
	text, _ := os.ReadFile(r.DataPath("run", name+".pid"))
	pid, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return pid
}

func (r harness) kill(name string) {
	pid := r.pid(name)
	require.Positive(r.t, pid)
	require.NoError(r.t, syscall.Kill(pid, syscall.SIGKILL))
	require.Eventually(r.t, func() bool { return !alive(pid) }, timeout, time.Millisecond)
}

func alive(pid int) bool { return stack.Exists(fmt.Sprintf("/proc/%d/exe", pid)) }

// startProcess creates a session with a background process, and returns a check that the process
// is still running.
func (r harness) startProcess() (stillRunning func()) {
	id := r.must("create")
	r.must("exec", "-d", id, "--", "sleep", "12345")
	return func() {
		r.t.Helper()
		require.Equal(r.t, "1", r.must("exec", id, "--", "pgrep", "-cfx", "sleep 12345"))
	}
}

func (r harness) requireNothingLeft() {
	r.t.Helper()
	require.NoDirExists(r.t, r.RuntimeDir)
	found, err := mountinfo.GetMounts(mountinfo.PrefixFilter(r.RuntimeDir))
	require.NoError(r.t, err)
	require.Empty(r.t, found)
	// A sandbox that another test is starting holds a copy of every mount for a moment.
	require.Eventually(r.t, func() bool {
		return testbed.Run(r.t, "losetup", "--associated", r.DataPath("volume.btrfs")) == ""
	}, timeout, stack.PollInterval)

	hash := filepath.Base(r.RuntimeDir)
	for _, pattern := range []string{"/sys/fs/cgroup/*" + hash, "/sys/fs/cgroup/*/*" + hash} {
		groups, _ := filepath.Glob(pattern)
		require.Empty(r.t, groups)
	}
	commands, _ := filepath.Glob("/proc/*/cmdline")
	for _, path := range commands {
		command, _ := os.ReadFile(path)
		require.NotContains(r.t, string(command), hash)
		require.NotContains(r.t, string(command), r.DataDir)
	}
}
