package e2e

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/stack"
)

// createUnsaveable makes a session with an unsynced file, and memory that gVisor cannot save.
func (r *rig) createUnsaveable() session {
	r.t.Helper()
	s := r.create()
	s.sh("echo kept >file; mkfifo p; exec 3<>p; rm p; sleep 999 &")
	return s
}

// requireBootedWithFiles checks the first command after a fall back to the disk.
func (s session) requireBootedWithFiles() {
	s.t.Helper()
	code, stdout, stderr := s.runCLI("exec", s.id, "--", "sh", "-c", "! pgrep -x sleep && cat file")
	assert.Equal(s.t, []any{0, "kept\n"}, []any{code, stdout}, stderr)
	assert.Regexp(s.t, "disk alone.*cannot save.*processes were lost", stderr)
}

func TestFilesOutliveMemoryThatCannotBeSaved(t *testing.T) {
	t.Parallel()
	r := private(t, stack.Options{Isolation: "gvisor", Settings: map[string]any{"node.pool_size": 0}})
	r.run("ASuspendFailsAndOffersTheDisk", suspendOffersTheDisk)
	r.run("UnaskedSuspendsFallBack", automaticSuspendsFallBack)
	r.run("DownFallsBack", downFallsBack)
	r.run("AForcedDownKeepsTheDisk", forcedDownKeepsTheDisk)
}

func suspendOffersTheDisk(t *testing.T, r *rig) {
	s := r.createUnsaveable()
	for _, command := range []string{"suspend", "fork"} {
		code, _, stderr := s.runCLI(command, s.id)
		assert.Equal(t, 1, code)
		assert.Regexp(t, "cannot save.*--disk-only", stderr)
	}
	s.sh("pgrep -x sleep")

	s.cli("suspend", "--disk-only", s.id)
	s.awaitSandboxes(0)
	s.dropLocalSnapshots()
	code, stdout, stderr := s.runCLI("exec", s.id, "--", "sh", "-c", "! pgrep -x sleep && cat file")
	assert.Equal(t, []any{0, "kept\n", ""}, []any{code, stdout, stderr})
}

func automaticSuspendsFallBack(t *testing.T, r *rig) {
	for flag, value := range map[string]string{"--suspend-at": "in 3s", "--idle-suspend": "1s"} {
		s := r.createUnsaveable()
		s.cli("update", s.id, flag, value)
		s.awaitState(suspended)
		assert.Regexp(t, "suspended.*disk alone", s.cli("events", s.id), flag)
		s.requireBootedWithFiles()
	}
}

func downFallsBack(t *testing.T, r *rig) {
	s, working, idle := r.createUnsaveable(), r.create(), r.create()
	working.start(bash("while sleep 1; do date >>log; done"))
	idle.mark()
	code, _, stderr := s.runCLI("down", "--data-dir", s.DataDir)
	require.NoError(t, s.Up())
	assert.Zero(t, code, stderr)
	assert.Contains(t, stderr, "its processes were lost")
	s.requireBootedWithFiles()

	t.Log("a job goes on after up, and a server that only listens sleeps on")
	working.awaitState(running)
	assert.Equal(t, suspended, idle.get().GetState())
}

func forcedDownKeepsTheDisk(t *testing.T, r *rig) {
	s := r.createWithoutFullTicks()
	s.snapshot(full)
	s.sh("echo kept >file")
	// While storage is unavailable, no suspend can finish.
	storage := filepath.Join(s.DataDir, "state", "snapshotter")
	info, err := os.Stat(storage)
	require.NoError(t, err)
	require.NoError(t, os.Chmod(storage, 0))
	require.NoError(t, errors.Join(s.Down("--force"), os.Chmod(storage, info.Mode()), s.Up()))

	code, stdout, stderr := s.runCLI("exec", s.id, "--", "cat", "file")
	assert.Equal(t, []any{0, "kept\n"}, []any{code, stdout}, stderr)
	assert.Regexp(t, "shut down.*processes were lost", stderr)
}
