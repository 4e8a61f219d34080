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
)

const patience = 30 * time.Second

// script is a program that is serving once it has made the file NAME.up in dir.
func script(dir, name, text string) Program {
	return Program{
		Name: name,
		Args: []string{"/bin/sh", "-c", `cd "$0"; ` + text, dir},
		Serving: func() bool {
			_, err := os.Stat(filepath.Join(dir, name+".up"))
			return err == nil
		},
	}
}

// run returns what stops the supervisor and waits for it.
func run(t *testing.T, s *Supervisor, programs ...Program) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error, 1)
	go func() { done <- s.Run(ctx, programs) }()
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
	}, patience, time.Millisecond)
	return pid
}

func TestAKilledProgramIsStartedAgain(t *testing.T) {
	dir := t.TempDir()
	s := &Supervisor{LogDir: dir, PIDDir: dir}
	s.Settle()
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
	program := func(name string) Program {
		return script(dir, name, strings.ReplaceAll(
			`trap 'echo -N >>order; exit' TERM; echo +N >>order; : >N.up; while sleep 0.02; do :; done`, "N", name))
	}
	last := program("b")
	stop := run(t, &Supervisor{LogDir: dir, PIDDir: dir}, program("a"), last)
	require.Eventually(t, last.Serving, patience, time.Millisecond)
	stop()

	order, err := os.ReadFile(filepath.Join(dir, "order"))
	require.NoError(t, err)
	require.Equal(t, "+a\n+b\n-b\n-a\n", string(order))
}

func TestAFailedStartGivesTheProgramsOwnWords(t *testing.T) {
	dir := t.TempDir()
	s := &Supervisor{LogDir: dir, PIDDir: dir}
	err := s.Run(t.Context(), []Program{
		script(dir, "a", ": >a.up; exec sleep 60"),
		script(dir, "b", "seq 100000; echo no such driver >&2; exit 3"),
	})
	require.ErrorContains(t, err, "b could not start (exit status 3)")
	require.ErrorContains(t, err, "no such driver")
	require.Less(t, len(err.Error()), errorBytes)
	require.NoFileExists(t, filepath.Join(dir, "a.pid"))
}
