//go:build long

// Package selftest tests `coppice doctor --self-test`.
package selftest

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/testbed"
)

// newDataDir names a data directory in parent. The self-test must leave parent empty.
func newDataDir(t *testing.T, parent string) string {
	testbed.BaseImage(t)
	t.Cleanup(func() {
		left, err := os.ReadDir(parent)
		require.NoError(t, err)
		assert.Empty(t, left)
	})
	return filepath.Join(parent, "data")
}

func writeConfig(t *testing.T, format string, args ...any) string {
	file := filepath.Join(t.TempDir(), "config.yaml")
	require.NoError(t, os.WriteFile(file, fmt.Appendf(nil, format, args...), 0o600))
	return file
}

// install returns the directory of the installed programs.
func install(t *testing.T) string {
	root := t.TempDir()
	testbed.Run(t, "make", "-C", stack.Checkout(), "--old-file=build", "install", "DESTDIR="+root, "PREFIX=")
	return filepath.Join(root, "lib", "coppice")
}

func TestSelfTestPassesFromAnInstallationBesideARunningStack(t *testing.T) {
	installed := filepath.Join(install(t), "coppice")
	own, err := stack.Start(stack.Options{Program: installed, Settings: map[string]any{"node.pool_size": 0}})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, own.Close()) })
	coppice := func(args ...string) string {
		output, err := own.Coppice(t.Context(), args...)
		require.NoError(t, err)
		return output
	}
	id := coppice("create")
	coppice("exec", id, "--", "sh", "-c", "echo kept >/dev/shm/note")
	before, err := own.SandboxesOf(id)
	require.NoError(t, err)

	// The settings name the running stack's Redis, sockets, volume and control group.
	withoutCheckout := []string{"unshare", "--mount", "sh", "-ec", `mount -t tmpfs empty "$0"; cd /; exec "$@"`, stack.Checkout()}
	r := start(t, append(withoutCheckout, installed), own.DataDir,
		"--json", "--config", filepath.Join(own.DataDir, "run", "config.yaml"))
	r.await("tour/Fork")
	requireGone := r.footprint()

	after, err := own.Sandboxes()
	require.NoError(t, err)
	require.Len(t, after, 1)
	assert.Equal(t, before[0].ID, after[0].ID)
	// The self-test must not hold on to the stack's volume.
	coppice("down")
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		left, err := own.Leftovers()
		require.NoError(c, err)
		// Its own processes count as the stack's, since their arguments name the data directory.
		assert.Empty(c, slices.DeleteFunc(left, func(one string) bool { return strings.Contains(one, "/coppice-selftest ") }))
	}, 10*time.Second, 100*time.Millisecond)
	require.DirExists(t, own.DataDir+"-self-test", "the self-test is still running")
	require.NoError(t, own.Up())

	printed, failed := r.report(0)
	assert.Empty(t, failed)
	requireGone()
	assert.NoDirExists(t, own.DataDir+"-self-test")
	assert.Equal(t, "kept", coppice("exec", id, "--", "cat", "/dev/shm/note"))
	assert.Equal(t, id, coppice("ls", "--quiet"))

	assert.Equal(t, stack.Isolation(), printed.Isolation)
	assert.Equal(t, strings.TrimSpace(testbed.Run(t, "uname", "-r")), printed.Host.Kernel)
	assert.Contains(t, read("/etc/os-release"), printed.Host.System)
	assert.Equal(t, read("/sys/fs/cgroup/cgroup.controllers") != "", printed.Host.CgroupVersion == 2)
	assert.Regexp(t, `\d`, printed.RuntimeVersion)
	var checks, timings []string
	for _, check := range printed.Checks {
		checks = append(checks, check.Name)
	}
	assert.Subset(t, checks, []string{"doctor/isolation", "conformance/Describe", "conformance/FailedStart", "tour/NoSecretInSnapshot", "benchmark/down"})
	for _, timing := range printed.Timings {
		timings = append(timings, timing.Name)
		assert.Positive(t, timing.Median, timing.Name)
	}
	assert.Equal(t, []string{"create", "command", "fork", "full-snapshot", "suspend", "restore"}, timings)

	access, err := client.StackConfig(own.DataDir)
	require.NoError(t, err)
	// The throwaway stack's keys begin as this one does.
	assert.NotContains(t, r.stdout.String()+r.stderr.String(), access.APIKey[:strings.Index(access.APIKey, "_")+1])
}

func TestSelfTestFailsWithADriverThatDoesNotPause(t *testing.T) {
	self, err := os.Executable()
	require.NoError(t, err)
	plugins := t.TempDir()
	require.NoError(t, os.Symlink(self, filepath.Join(plugins, "coppice-isolation-faulty")))
	file := writeConfig(t, "plugin_dir: %s\nplugins: {isolation-faulty: {env: {%s: %s, TOKEN: the-drivers-secret}}}",
		plugins, realDriver, stack.Bin("coppice-isolation-"+stack.Isolation()))

	r := start(t, built(), newDataDir(t, t.TempDir()), "--json", "--config", file, "--isolation", "faulty")
	r.await("conformance/Boot")
	requireGone := r.footprint()
	printed, failed := r.report(1)
	requireGone()
	assert.Subset(t, slices.Collect(maps.Keys(failed)), []string{"conformance/PauseAndResume", "conformance/CheckpointAndRestore"})
	assert.NotContains(t, failed, "conformance/Boot")
	assert.Contains(t, failed["conformance/PauseAndResume"], "STATE_PAUSED")
	assert.Contains(t, r.stderr.String(), "checks failed, first conformance/PauseAndResume: ")
	assert.Empty(t, printed.Timings)
	assert.NotContains(t, r.stdout.String(), "the-drivers-secret")
}

func TestSelfTestFailsWithABrokenRuntime(t *testing.T) {
	// The driver's probe uses runsc's command `do`, and a sandbox boots by `run`.
	for command, check := range map[string]string{"do": "doctor/isolation", "run": "conformance/Boot"} {
		t.Run(command, func(t *testing.T) {
			dir := t.TempDir()
			script := fmt.Sprintf("#!/bin/sh\ncase \" $* \" in *' %s '*) echo this runsc is damaged >&2; exit 1;; esac\nexec %s \"$@\"\n", command, stack.Bin("runsc"))
			require.NoError(t, os.WriteFile(filepath.Join(dir, "runsc"), []byte(script), 0o755))
			require.NoError(t, os.Symlink(stack.Bin("gvisor-bin"), filepath.Join(dir, "gvisor-bin")))
			file := writeConfig(t, "node: {drivers: {gvisor: {runsc: %s/runsc}}}", dir)

			r := start(t, built(), newDataDir(t, t.TempDir()), "--config", file, "--isolation", "gvisor")
			assert.Equal(t, 1, r.wait())
			assert.Regexp(t, "(?m)^FAILED  "+check+": .*this runsc is damaged", r.stdout.String())
			assert.Regexp(t, "1 of .* checks failed, first "+check+": .*this runsc is damaged", r.stderr.String())
		})
	}
}

func TestSelfTestFailsWithABrokenService(t *testing.T) {
	programs := install(t)
	require.NoError(t, os.WriteFile(filepath.Join(programs, "coppice-gateway"), []byte("#!/bin/sh\necho this gateway is damaged >&2; exit 1\n"), 0o755))
	printed, failed := start(t, []string{filepath.Join(programs, "coppice")}, newDataDir(t, t.TempDir()), "--json").report(1)
	assert.Len(t, failed, 1)
	assert.Contains(t, failed["tour/Up"], "this gateway is damaged")
	assert.Empty(t, printed.Timings)
}

// On btrfs, the killed run leaves subvolumes.
func TestSelfTestLeavesNothingAfterAKillAndCtrlC(t *testing.T) {
	dataDir := newDataDir(t, testbed.Btrfs(t, "20G"))
	killed := start(t, built(), dataDir)
	killed.await("conformance/Boot")
	second := start(t, built(), dataDir)
	assert.Equal(t, 1, second.wait())
	assert.Contains(t, second.stderr.String(), "another self-test is running")

	killed.await("tour/Fork")
	requireKilledGone := killed.footprint()
	require.NoError(t, killed.cmd.Process.Kill())
	killed.wait()
	require.DirExists(t, dataDir+"-self-test")

	interrupted := start(t, built(), dataDir, "--json")
	interrupted.await("conformance/CheckpointAndRestore")
	requireGone := interrupted.footprint()
	require.NoError(t, interrupted.interrupt())
	_, failed := interrupted.report(1)
	assert.Contains(t, failed["self-test/finish"], "interrupt")
	assert.NotContains(t, failed, "self-test/clean-up")
	requireKilledGone()
	requireGone()
}

func TestSelfTestRefusesBadInput(t *testing.T) {
	dataDir := newDataDir(t, t.TempDir())
	for flags, cause := range map[string]string{
		"--listen :7420 --join a:1": "does not take --join or --listen",
		"--timeout-scale 0":         "--timeout-scale must be above 0",
		"--config /no/such/file":    "/no/such/file: no such file",
		"--isolation nothing":       `"nothing" is not installed`,
		"--data-dir /no/such/dir":   "pass another --data-dir",
	} {
		r := start(t, built(), dataDir, strings.Fields(flags)...)
		assert.Equal(t, 1, r.wait(), flags)
		assert.Contains(t, r.stderr.String(), cause)
	}

	hidingTheCache := []string{"unshare", "--mount", "sh", "-ec", `mount -t tmpfs empty /var/cache; exec "$@"`, "sh", stack.Bin("coppice")}
	r := start(t, hidingTheCache, dataDir)
	assert.Equal(t, 1, r.wait())
	assert.Contains(t, r.stderr.String(), "the base template has not been built")

	// Somebody else's directory has the name that the self-test would use.
	other := filepath.Join(t.TempDir(), "data")
	require.NoError(t, os.MkdirAll(other+"-self-test/state", 0o700))
	r = start(t, built(), other)
	assert.Equal(t, 1, r.wait())
	assert.Contains(t, r.stderr.String(), "no self-test made it")
	assert.DirExists(t, other+"-self-test/state")
}
