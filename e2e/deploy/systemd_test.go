//go:build deploy

package deploy

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/testbed"
)

// bootSystemd runs a real systemd that knows only the shipped unit, as the manager of a user
// and with a control group of its own. Its shutdown stops units as a machine's does.
func bootSystemd(t *testing.T, s *stack.Stack) (systemctl func(...string) string, shutDown func()) {
	units, run := t.TempDir(), testbed.Dir(t)
	shipped, err := os.ReadFile(filepath.Join(stack.Checkout(), "deploy", "systemd", "coppice.service"))
	require.NoError(t, err)
	for name, text := range map[string]string{
		"coppice.service": strings.NewReplacer("/usr/local/bin/coppice", s.Program, "/var/lib/coppice", s.DataDir, "/etc/default/coppice", units+"/env").Replace(string(shipped)),
		"env":             "COPPICE_FLAGS=--listen 127.0.0.1:0 --isolation gvisor\nCOPPICE__NODE__POOL_SIZE=1\n",
		"default.target":  "[Unit]\n", "basic.target": "[Unit]\n", "shutdown.target": "[Unit]\nDefaultDependencies=no\n",
		"exit.target":  "[Unit]\nDefaultDependencies=no\nRequires=exit.service\nAfter=exit.service\n",
		"exit.service": "[Unit]\nDefaultDependencies=no\nRequires=shutdown.target\nAfter=shutdown.target\nSuccessAction=exit-force\n[Service]\nSlice=-.slice\n",
	} {
		require.NoError(t, os.WriteFile(filepath.Join(units, name), []byte(text), 0o644))
	}
	env := []string{"XDG_RUNTIME_DIR=" + run, "SYSTEMD_UNIT_PATH=" + units, "SYSTEMD_LOG_TARGET=console", "HOME=" + run, "PATH=" + os.Getenv("PATH")}
	group := filepath.Base(run)
	const groups = `for root in /sys/fs/cgroup /sys/fs/cgroup/unified /sys/fs/cgroup/systemd; do [ -e $root/cgroup.procs ] || continue; %s; done`
	manager := exec.Command("unshare", "--mount", "sh", "-ec", fmt.Sprintf(groups, `mkdir $root/$0; echo $$ >$root/$0/cgroup.procs`)+`
		mount -t tmpfs empty /run/systemd; mkdir /run/systemd/system; exec /lib/systemd/systemd --user`, group)
	var log strings.Builder
	manager.Env, manager.Stdout, manager.Stderr, manager.WaitDelay = env, &log, &log, time.Second
	require.NoError(t, os.MkdirAll("/run/systemd", 0o755))
	require.NoError(t, manager.Start())
	shutDown = func() {
		if manager.Process.Signal(syscall.SIGTERM) == nil {
			defer time.AfterFunc(2*time.Minute, func() { _ = manager.Process.Kill() }).Stop()
			assert.NoError(t, manager.Wait(), "%s", &log)
			testbed.Run(t, "sh", "-ec", fmt.Sprintf(groups, `find $root/$0 -depth -type d -delete`), group)
		}
	}
	t.Cleanup(shutDown)
	require.Eventually(t, func() bool { _, err := os.Stat(run + "/systemd/private"); return err == nil }, time.Minute, 20*time.Millisecond)
	return func(args ...string) string {
		cmd := exec.Command("nsenter", append([]string{"--mount", "--target", fmt.Sprint(manager.Process.Pid), "systemctl", "--user"}, args...)...)
		cmd.Env = env
		output, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s\n%s", output, s.Logs(5))
		return strings.TrimSpace(string(output))
	}, shutDown
}

// startMemoryProbe starts a process whose state is only in memory, and returns a function that checks it.
func startMemoryProbe(t *testing.T, s *stack.Stack) (session string, remembers func()) {
	session = must(t, s, "create")
	must(t, s, "exec", "-d", session, "--", "sleep", "86400")
	return session, func() {
		t.Helper()
		assert.Equal(t, "1", must(t, s, "exec", session, "--", "pgrep", "-cx", "sleep"))
	}
}

func TestSystemdKeepsSessionsThroughACrashAReloadAndAShutdown(t *testing.T) {
	s, err := stack.New(stack.Options{})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, s.Close()) })
	systemctl, shutDown := bootSystemd(t, s)
	systemctl("start", "coppice")
	session, remembers := startMemoryProbe(t, s)
	assert.Equal(t, "continue", systemctl("show", "--value", "--property", "OOMPolicy", "coppice"))

	require.NoError(t, s.Signal(t.Context(), "supervisor", syscall.SIGKILL))
	require.Eventually(t, func() bool {
		return systemctl("show", "--value", "--property", "NRestarts,ActiveState", "coppice") == "1\nactive"
	}, 2*time.Minute, 100*time.Millisecond)
	remembers()

	replaced := systemctl("show", "--value", "--property", "MainPID", "coppice")
	systemctl("reload", "coppice")
	supervisor, err := s.PID(t.Context(), "supervisor")
	require.NoError(t, err)
	assert.NotEqual(t, replaced, fmt.Sprint(supervisor))
	assert.Equal(t, fmt.Sprint(supervisor), systemctl("show", "--value", "--property", "MainPID", "coppice"))
	remembers()
	assert.NotContains(t, must(t, s, "events", session), "suspended")

	shutDown()
	left, err := s.Leftovers()
	require.NoError(t, err)
	assert.Empty(t, left)
	systemctl, _ = bootSystemd(t, s)
	systemctl("start", "coppice")
	assert.Contains(t, must(t, s, "ls"), "suspended")
	remembers()
}
