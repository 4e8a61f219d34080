package e2e

import (
	"crypto/rand"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/creack/pty"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/testbed"
)

// cli runs a command that must succeed.
func (r *rig) cli(args ...string) string {
	r.t.Helper()
	output, err := r.Coppice(r.ctx, args...)
	require.NoError(r.t, err)
	return output
}

// outcome runs a command that may fail.
func outcome(t *testing.T, cmd *exec.Cmd) (code int, stdout, stderr string) {
	t.Helper()
	var out, errOut strings.Builder
	cmd.Stdout, cmd.Stderr = &out, &errOut
	if err := cmd.Run(); err != nil {
		require.ErrorAs(t, err, new(*exec.ExitError))
	}
	return cmd.ProcessState.ExitCode(), out.String(), errOut.String()
}

func TestCLISessionsAndHistory(t *testing.T) {
	r, name := shared(t), "box-"+rand.Text()
	s := r.own(r.cli("create", "--name", name, "--memory", "256MiB", "--env", "A=b=c", "--label", "test="+name))
	assert.Equal(t, "b=c", r.cli("exec", name, "--", "printenv", "A"))
	assert.Equal(t, s.id, r.cli("ls", "-q", "--label", "test="+name))
	assert.Contains(t, r.cli("ls"), name)

	for _, step := range [][2]string{{"pause", "paused"}, {"resume", "running"}, {"suspend", "suspended"}, {"restore", "running"}} {
		assert.Empty(t, r.cli(step[0], name))
		var shown struct{ ID, State, Node string }
		require.NoError(t, json.Unmarshal([]byte(r.cli("inspect", "--json", name)), &shown))
		assert.Equal(t, []string{s.id, step[1], r.Config.Node.ID}, []string{shown.ID, shown.State, shown.Node})
	}
	assert.Contains(t, r.cli("events", name), "suspended")

	snapshot := r.cli("snapshot", "--full", "--wait-stored", "--name", "clean", name)
	assert.Regexp(t, snapshot+` +clean +full +stored`, r.cli("snapshots", name))
	s.sh("touch dirt")
	children := strings.Fields(r.cli("fork", "-n", "2", "--at", "clean", name))
	require.Len(t, children, 2)
	r.cli("rollback", name, "clean")
	for _, id := range append(children, s.id) {
		r.own(id).sh("test ! -e dirt")
	}

	r.cli(append([]string{"rm", name}, children...)...)
	assert.Empty(t, r.cli("ls", "-q", "--label", "test="+name))
	assert.Equal(t, "42", r.cli("run", "--label", "test="+name, "--", "python3", "-c", "print(6*7)"))
	assert.Empty(t, r.cli("ls", "-q", "--label", "test="+name))
}

func TestCLIExitCodes(t *testing.T) {
	s := shared(t).create()
	for _, c := range []struct {
		args           []string
		code           int
		stdout, stderr string
	}{
		{[]string{"exec", s.id, "--", "sh", "-c", "echo out; echo err >&2; exit 7"}, 7, "out\n", "^err\n"},
		{[]string{"exec", "-i", s.id, "--", "cat"}, 0, "in\x00\xff\r\n", ""},
		{[]string{"exec", "--user", "root", "--cwd", "/etc", s.id, "--", "sh", "-c", "id -u; pwd"}, 0, "0\n/etc\n", ""},
		{[]string{"exec", s.id, "--", "sh", "-c", "kill $$"}, 143, "", ""},
		{[]string{"exec", "--timeout", "100ms", s.id, "--", "sleep", "1000"}, 124, "", ""},
		{[]string{"exec", s.id, "--", "nonesuch"}, 125, "", "nonesuch"},
		{[]string{"exec", "nobody", "--", "true"}, 125, "", "nobody"},
		{[]string{"inspect", "nobody"}, 1, "", "nobody"},
		{[]string{"create", "--memory", "lots"}, 1, "", "lots"},
	} {
		cmd := s.Command(s.ctx, c.args...)
		cmd.Stdin = strings.NewReader("in\x00\xff\r\n")
		code, stdout, stderr := outcome(t, cmd)
		assert.Equal(t, c.code, code, "%q: %s", c.args, stderr)
		assert.Equal(t, c.stdout, stdout, c.args)
		assert.Regexp(t, c.stderr, stderr, c.args)
	}
}

func TestCLIBackgroundProcesses(t *testing.T) {
	s := shared(t).create()
	process := s.cli("exec", "-d", s.id, "--", "sh", "-c", "echo begun; touch begun; exec sleep 1000")
	s.awaitScript("test -e begun")
	assert.Contains(t, s.cli("ps", s.id), process)
	s.cli("kill", "-s", "TERM", s.id, process)
	code, stdout, _ := outcome(t, s.Command(s.ctx, "attach", s.id, process))
	assert.Equal(t, 143, code)
	assert.Equal(t, "begun\n", stdout)
	assert.NotContains(t, s.cli("ps", s.id), process)
}

// shell is `coppice shell` on a terminal.
type shell struct {
	*exec.Cmd
	t        *testing.T
	terminal *os.File
}

func (s session) openShell() shell {
	cmd := s.Command(s.ctx, "shell", s.id)
	terminal, err := pty.StartWithSize(cmd, &pty.Winsize{Rows: 31, Cols: 97})
	require.NoError(s.t, err)
	s.t.Cleanup(func() { _ = terminal.Close() })
	opened := shell{cmd, s.t, terminal}
	opened.expect("", "$ ")
	return opened
}

// expect types keys, and reads on until text has been shown.
func (s shell) expect(keys, text string) {
	s.t.Helper()
	_, err := s.terminal.WriteString(keys)
	require.NoError(s.t, err)
	var screen []byte
	for buffer := make([]byte, 4096); !strings.Contains(string(screen), text); {
		n, err := s.terminal.Read(buffer)
		require.NoError(s.t, err, "waiting for %q in %q", text, screen)
		screen = append(screen, buffer[:n]...)
	}
}

func TestCLIShellOnATerminal(t *testing.T) {
	s := shared(t).create()
	cmd := s.openShell()
	terminal, expect := cmd.terminal, cmd.expect
	expect("stty size\r", "31 97")
	require.NoError(t, pty.Setsize(terminal, &pty.Winsize{Rows: 40, Cols: 120}))
	expect("until stty size | grep 120; do sleep 0.05; done\r", "40 120")
	s.must(terminal.WriteString("sleep 1000\r"))
	s.awaitScript("pgrep -fx 'sleep 1000'")
	s.suspend()
	s.must(terminal.WriteString("\x03"))
	s.awaitScript("! pgrep -fx 'sleep 1000'")
	expect("echo code $?\r", "code 130")
	s.must(terminal.WriteString("exit 5\r"))
	require.Error(t, cmd.Wait())
	assert.Equal(t, 5, cmd.ProcessState.ExitCode())
}

func TestCLICopiesFolders(t *testing.T) {
	s, dir := shared(t).create(), t.TempDir()
	source, copied := filepath.Join(dir, "source"), filepath.Join(dir, "copy")
	require.NoError(t, os.MkdirAll(filepath.Join(source, "deep", "empty"), 0o755))
	require.NoError(t, os.WriteFile(filepath.Join(source, "deep", "a b ü"), numbers(300000), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(source, "run"), []byte("#!/bin/sh\necho ran\n"), 0o755))
	require.NoError(t, os.Symlink("/etc/passwd", filepath.Join(source, "link")))

	s.suspend()
	s.cli("cp", source, s.id+":project")
	assert.Equal(t, "ran\nuser 600", s.sh("project/run; stat -c '%U %a' 'project/deep/a b ü'"))
	s.cli("cp", s.id+":project", copied)
	testbed.Run(t, "diff", "--recursive", "--no-dereference", source, copied)

	code, _, stderr := outcome(t, s.Command(s.ctx, "cp", s.id+":/etc/shadow", dir))
	assert.Equal(t, 1, code)
	assert.Contains(t, stderr, "permission denied")
	assert.NoFileExists(t, filepath.Join(dir, "shadow"))
}

func TestBadInputNotBeingRoot(t *testing.T) {
	r := shared(t)
	// The checkout may be closed to other users.
	dir := testbed.Dir(t)
	require.NoError(t, os.Chmod(dir, 0o777))
	program, dataDir := filepath.Join(dir, "coppice"), filepath.Join(dir, "data")
	testbed.Run(t, "install", r.Program, program)

	cmd := exec.CommandContext(r.ctx, program, "up", "--data-dir", dataDir, "--listen", "127.0.0.1:0")
	cmd.Dir, cmd.SysProcAttr = dir, &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	code, _, stderr := outcome(t, cmd)
	assert.Equal(t, 1, code)
	assert.Regexp(t, "root.*sudo", stderr)
	assert.NoDirExists(t, dataDir)
}

func TestDoctorAgreesWithARunningStack(t *testing.T) {
	r := shared(t)
	var report struct {
		OK        bool
		Isolation string
	}
	output := r.cli("doctor", "--json", "--data-dir", r.DataDir, "--config", filepath.Join(r.DataDir, "run", "config.yaml"))
	require.NoError(t, json.Unmarshal([]byte(output), &report))
	assert.True(t, report.OK)
	assert.Equal(t, r.create().get().GetIsolation(), report.Isolation)
}
