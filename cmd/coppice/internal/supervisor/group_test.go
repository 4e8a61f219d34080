package supervisor

import (
	"context"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/cmd/coppice/internal/stack"
)

const timeout = 30 * time.Second

// script is a program that is serving once it has made the file NAME.up in dir.
func script(dir, name, text string) program {
	return program{
		name: name,
		Process: stack.Process{
			Args: []string{"/bin/sh", "-c", `cd "$0"; ` + text, dir},
			Serving: func() bool {
				_, err := os.Stat(filepath.Join(dir, name+".up"))
				return err == nil
			},
		},
	}
}

// run returns what stops the supervisor and waits for it.
func run(t *testing.T, s *programGroup, programs ...program) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error, 1)
	go func() { done <- s.run(ctx, programs) }()
	return func() {
		cancel()
		require.NoError(t, <-done)
	}
}

func nextPID(t *testing.T, path string, old int) (pid int) {
	require.Eventually(t, func() bool {
		text, _ := os.ReadFile(path)
		pid, _ = strconv.Atoi(strings.TrimSpace(string(text)))
		return pid != 0 && pid != old
	}, timeout, time.Millisecond)
	return pid
}

func TestAKilledProgramIsStartedAgain(t *testing.T) {
	dir := t.TempDir()
	s := &programGroup{logDir: dir, pidDir: dir}
	s.enableRestarts()
	stop := run(t, s, script(dir, "a", ": >a.up; exec sleep 60"))

	pidFile := filepath.Join(dir, "a.pid")
	pid := nextPID(t, pidFile, 0)
	for range 3 {
		require.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
		pid = nextPID(t, pidFile, pid)
	}
	stop()
	require.ErrorIs(t, syscall.Kill(pid, 0), syscall.ESRCH)
	require.NoFileExists(t, pidFile)
}

func TestProgramsStartInOrderAndStopInReverse(t *testing.T) {
	dir := t.TempDir()
	ordered := func(name string) program {
		return script(dir, name, strings.ReplaceAll(
			`trap 'echo -N >>order; exit' TERM; echo +N >>order; : >N.up; while sleep 0.02; do :; done`, "N", name))
	}
	last := ordered("b")
	stop := run(t, &programGroup{logDir: dir, pidDir: dir}, ordered("a"), last)
	require.Eventually(t, last.Serving, timeout, time.Millisecond)
	stop()

	order, err := os.ReadFile(filepath.Join(dir, "order"))
	require.NoError(t, err)
	require.Equal(t, "+a\n+b\n-b\n-a\n", string(order))
}

func TestAFailedStartReportsTheProgramsOutput(t *testing.T) {
	dir := t.TempDir()
	s := &programGroup{logDir: dir, pidDir: dir}
	err := s.run(t.Context(), []program{
		script(dir, "a", ": >a.up; exec sleep 60"),
		script(dir, "b", "seq 100000; echo no such driver >&2; exit 3"),
	})
	require.ErrorContains(t, err, "b could not start (exit status 3)")
	require.ErrorContains(t, err, "no such driver")
	require.Less(t, len(err.Error()), errorBytes)
	require.NoFileExists(t, filepath.Join(dir, "a.pid"))
}
