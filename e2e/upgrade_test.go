//go:build long

package e2e

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/testbed"
)

// installOld returns a directory with an old Coppice and an old gVisor. COPPICE_TEST_OLD_BIN
// may name the programs of an earlier version.
func installOld(t *testing.T) (dir string) {
	dir = t.TempDir()
	require.NoError(t, stack.Install(dir, cmp.Or(os.Getenv("COPPICE_TEST_OLD_BIN"), stack.Bin("")), "old"))
	require.NoError(t, stack.InstallGVisor(dir, "old"))
	return dir
}

func installNew(t *testing.T, dir string) {
	require.NoError(t, stack.Install(dir, stack.Bin(""), "new"))
	require.NoError(t, stack.InstallGVisor(dir, "new"))
}

func upFrom(t *testing.T, dir string) *rig {
	return private(t, stack.Options{Program: filepath.Join(dir, "coppice"), Isolation: "gvisor", Settings: map[string]any{"node.pool_size": 1}})
}

// requireBuild checks what the session says that it runs on, and that it does: the
// mark is at the end of its guest daemon and of its gVisor's version.
func (s session) requireBuild(digest, mark string) {
	s.t.Helper()
	require.Equal(s.t, mark, s.sh("sudo tail -c 3 /proc/1/exe"))
	require.Equal(s.t, digest, s.get().GetRuntimeDigest())
	var programs []string
	for _, pid := range s.awaitSandboxes(1)[0].PIDs {
		program, _ := os.Readlink(fmt.Sprintf("/proc/%d/exe", pid))
		programs = append(programs, program)
	}
	require.Contains(s.t, strings.Join(programs, " "), digest+"/programs/gvisor-bin/gvisor_sentry")
	require.Regexp(s.t, "^runsc version .*"+mark+"\n", testbed.Run(s.t, s.Volume("runtimes", digest, "programs", "runsc"), "--version"))
}

func TestAnUpgradeStrandsNobody(t *testing.T) {
	t.Parallel()
	dir := installOld(t)
	r := upFrom(t, dir)
	old := r.onlyNode().GetRuntimeDigest()
	assert.Equal(t, old+"  -\n", testbed.Run(t, "sh", "-c", `cd "$0"; export LC_ALL=C; sha256sum gvisor-bin/* runsc | sha256sum`, dir))
	awake, asleep, unreadable := r.create(), r.create(), r.create()
	awakeToken, asleepToken := awake.mark(), asleep.mark()
	r.cli("template", "build", "warm", "--session", awake.id)
	r.cli("template", "build", "started", "--session", awake.id, "--start", "sleep infinity")
	asleep.suspend()
	before := awake.awaitSandboxes(1)[0].ID

	t.Log("the installed files are replaced under the running stack")
	installNew(t, dir)
	unreadableToken := unreadable.mark()
	unreadable.snapshot(full)
	lost := unreadable.awaitSandboxes(1)[0].ID
	require.NoError(t, os.WriteFile(r.Volume("sandboxes", lost, "sandbox.pb"), []byte("not a record"), 0o600))

	require.NoError(t, r.Restart())
	upgraded := r.onlyNode()
	current := upgraded.GetRuntimeDigest()
	require.NotEqual(t, old, current)
	assert.Regexp(t, "new$", upgraded.GetRuntimeVersion())
	for _, part := range []string{"supervisor", "scheduler", "node", "snapshotter", "credentials", "gateway", "edge", "isolation", "storage", "vault"} {
		pid, err := r.PID(r.ctx, part)
		require.NoError(t, err)
		assert.Equal(t, "new", testbed.Run(t, "tail", "-c", "3", fmt.Sprintf("/proc/%d/exe", pid)), part)
	}

	t.Log("a running session goes on in its sandbox, and its forks share its build")
	assert.Equal(t, before, awake.awaitSandboxes(1)[0].ID)
	awake.pause()
	awake.requireMark(awakeToken)
	child := awake.fork(1)[0]
	child.requireMark(awakeToken)
	child.requireBuild(old, "old")

	t.Log("new sessions get the new build, also from a template with old memory and a start command")
	r.create().requireBuild(current, "new")
	r.own(r.cli("create", "--template", "started")).requireBuild(current, "new")

	t.Log("a template without a start command keeps its processes, and so its build")
	warm := r.own(r.cli("create", "--template", "warm"))
	warm.requireMark(awakeToken)
	warm.requireBuild(old, "old")
	warm.remove()

	t.Log("a damaged record has cost only its own sandbox")
	assert.FileExists(t, r.Volume("lost", lost, "disk", "disk.ext4"))
	r.eventually(func(c *assert.CollectT) { assert.Greater(c, unreadable.get().GetGeneration(), uint64(1)) })
	_, err := r.Run(r.ctx, unreadable.id, bash("true"), client.Streams{})
	require.NotNil(t, client.FilesLost(err), "the first caller is told: %v", err)
	unreadable.requireMark(unreadableToken)

	t.Log("a boot from the disk moves a session to the new build")
	awake.suspend()
	r.cli("restore", "--disk-only", awake.id)
	awake.requireBuild(current, "new")
	assert.Equal(t, awakeToken, awake.sh("cat mark"))

	t.Log("a suspended session brings its build from the bucket")
	child.remove()
	unreadable.remove()
	r.eventually(func(c *assert.CollectT) { assert.NoDirExists(c, r.Volume("runtimes", old)) })
	asleep.dropLocalSnapshots()
	asleep.requireMark(asleepToken)
	asleep.requireBuild(old, "old")
}
