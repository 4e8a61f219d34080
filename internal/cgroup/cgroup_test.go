package cgroup

import (
	"crypto/rand"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/moby/sys/mountinfo"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var small = Limits{CPUs: 2, MemoryBytes: 32 << 20, Processes: 16}

func realGroup(t *testing.T) (*Tree, []string) {
	tree, err := Open("coppice-test-" + rand.Text())
	require.NoError(t, err)
	t.Cleanup(func() {
		require.NoError(t, tree.Remove("a"))
		require.NoError(t, tree.RemoveTree())
	})
	dirs, err := tree.Create("a", small)
	require.NoError(t, err)
	return tree, dirs
}

func shellIn(dirs []string, script string) *exec.Cmd {
	join := `for dir; do echo $$ >"$dir/cgroup.procs" || exit; done; `
	return exec.Command("sh", append([]string{"-c", join + script, "sh"}, dirs...)...)
}

func TestRemoveEndsProcesses(t *testing.T) {
	tree, dirs := realGroup(t)
	_, err := tree.Create("a", Limits{CPUs: 1, MemoryBytes: 64 << 20, Processes: 32})
	require.NoError(t, err, "limits can be raised")
	ready := filepath.Join(t.TempDir(), "ready")
	shell := shellIn(dirs, "sleep 600 & touch "+ready+"; wait")
	require.NoError(t, shell.Start())
	require.EventuallyWithT(t, func(t *assert.CollectT) { assert.FileExists(t, ready) }, time.Minute, 5*time.Millisecond)

	ids, err := tree.List()
	require.NoError(t, err)
	assert.Equal(t, []string{"a"}, ids)
	require.ErrorContains(t, tree.RemoveTree(), "still in use")

	require.NoError(t, tree.Remove("a"))
	require.ErrorContains(t, shell.Wait(), "killed")
	for _, dir := range dirs {
		assert.NoDirExists(t, dir)
	}
}

func TestOutOfMemory(t *testing.T) {
	tree, dirs := realGroup(t)
	assert.False(t, tree.OutOfMemory("a"))
	require.Error(t, shellIn(dirs, "exec dd if=/dev/zero of=/dev/null bs=128M count=1").Run())
	assert.True(t, tree.OutOfMemory("a"))
}

func TestCPUTime(t *testing.T) {
	tree, dirs := realGroup(t)
	shell := shellIn(dirs, "i=0; while [ $i -lt 100000 ]; do i=$((i+1)); done")
	used, err := tree.CPUTime("a")
	require.NoError(t, err)
	assert.Zero(t, used)
	require.NoError(t, shell.Run())
	used, err = tree.CPUTime("a")
	require.NoError(t, err)
	assert.InEpsilon(t, shell.ProcessState.UserTime()+shell.ProcessState.SystemTime(), used, 0.5)

	require.NoError(t, tree.Remove("a"))
	assert.Empty(t, tree.cpuCounters)
	_, err = tree.CPUTime("a")
	require.Error(t, err)
}

func TestVersion1(t *testing.T) {
	root := t.TempDir()
	put := func(name, content string) {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(root, name)), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(root, name), []byte(content), 0o644))
	}
	// No hierarchy is mounted under the name of its controller.
	want := map[string]string{
		"one/tree/a/cpu.cfs_quota_us":            "200000",
		"one/tree/a/cpu.cfs_period_us":           "100000",
		"one/tree/a/pids.max":                    "16",
		"two/tree/a/memory.limit_in_bytes":       "33554432",
		"two/tree/a/memory.memsw.limit_in_bytes": "33554432",
		"two/tree/a/memory.swappiness":           "0",
	}
	for name := range want {
		put(name, "1")
	}
	tree, err := open("tree", []*mountinfo.Info{
		{Mountpoint: filepath.Join(root, "one"), FSType: "cgroup", VFSOptions: "rw,cpu,cpuacct,pids"},
		{Mountpoint: filepath.Join(root, "two"), FSType: "cgroup", VFSOptions: "rw,memory"},
	})
	require.NoError(t, err)
	_, err = tree.Create("a", small)
	require.NoError(t, err)
	files, err := filepath.Glob(filepath.Join(root, "*/tree/a/*"))
	require.NoError(t, err)
	assert.Len(t, files, len(want))
	for name, value := range want {
		got, err := os.ReadFile(filepath.Join(root, name))
		require.NoError(t, err)
		assert.Equal(t, value, string(got), name)
	}

	put("two/tree/a/memory.stat", "cache 16384\ndirty 4096\nwriteback 8192\n")
	put("two/tree/a/memory.oom_control", "under_oom 0\noom_kill 1\n")
	assert.EqualValues(t, 12288, tree.DirtyBytes("a"))
	assert.True(t, tree.OutOfMemory("a"))
}

func TestVersion2(t *testing.T) {
	root := t.TempDir()
	put := func(name, content string) {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(root, name)), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(root, name), []byte(content), 0o644))
	}
	want := map[string]string{
		"cgroup.subtree_control":      "+cpu +memory +pids",
		"tree/cgroup.subtree_control": "+cpu +memory +pids",
		"tree/a/cpu.max":              "200000 100000",
		"tree/a/memory.max":           "33554432",
		"tree/a/memory.swap.max":      "0",
		"tree/a/pids.max":             "16",
	}
	for name := range want {
		put(name, "")
	}
	mounts := []*mountinfo.Info{{Mountpoint: root, FSType: "cgroup2"}}

	put("cgroup.controllers", "cpuset cpu io\n")
	_, err := open("tree", mounts)
	require.ErrorContains(t, err, "offers memory, pids")

	put("cgroup.controllers", "cpuset cpu io memory pids\n")
	tree, err := open("tree", mounts)
	require.NoError(t, err)
	dirs, err := tree.Create("a", small)
	require.NoError(t, err)
	assert.Equal(t, []string{filepath.Join(root, "tree/a")}, dirs)
	for name, value := range want {
		got, err := os.ReadFile(filepath.Join(root, name))
		require.NoError(t, err)
		assert.Equal(t, value, string(got), name)
	}

	put("tree/a/memory.events", "max 9\noom 1\noom_kill 0\noom_group_kill 0\n")
	assert.False(t, tree.OutOfMemory("a"))
	put("tree/a/memory.events", "max 9\noom 1\noom_kill 10\noom_group_kill 0\n")
	assert.True(t, tree.OutOfMemory("a"))

	put("tree/a/memory.stat", "file 8192\nfile_dirty 4096\n")
	assert.EqualValues(t, 4096, tree.DirtyBytes("a"))

	put("tree/a/cpu.stat", "usage_usec 1500\nuser_usec 1000\n")
	used, err := tree.CPUTime("a")
	require.NoError(t, err)
	assert.Equal(t, 1500*time.Microsecond, used)

	require.NoError(t, os.Remove(filepath.Join(root, "tree/a/memory.swap.max")))
	_, err = tree.Create("a", small)
	require.NoError(t, err, "a kernel without swap accounting")
	assert.NoFileExists(t, filepath.Join(root, "tree/a/memory.swap.max"))
	_, err = tree.CPUTime("missing")
	require.Error(t, err)
	_, err = tree.Create("a", Limits{})
	require.ErrorContains(t, err, "above zero")
	for _, id := range []string{"", ".", "..", "../other"} {
		_, err = tree.Create(id, small)
		require.ErrorContains(t, err, "cannot name")
		assert.Empty(t, tree.group(id))
	}
}
