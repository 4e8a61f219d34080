package supervisor

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/google/renameio/v2"

	"github.com/coppice/coppice/cmd/coppice/internal/stack"
)

const (
	// A program that ran for longer than steadyAge is restarted at once, without backoff.
	steadyAge    = 2 * time.Second
	firstBackoff = 50 * time.Millisecond
	maxBackoff   = 5 * time.Second

	// gracePeriod is how long a program gets between SIGTERM and SIGKILL.
	gracePeriod = 20 * time.Second
	// drainTime is how long a dead program's children may go on writing its log.
	drainTime     = 100 * time.Millisecond
	probeInterval = 10 * time.Millisecond
)

// program is a process to keep running.
type program struct {
	name string
	stack.Process
	// before, if set, runs before the first start.
	before func(context.Context) error
}

// programGroup runs a list of programs, with a log and a pid file for each.
type programGroup struct {
	logDir, pidDir string

	restarts atomic.Bool
}

// enableRestarts ends the start-up phase. Until then, a program that exits makes run fail.
// From then on, it is restarted.
func (s *programGroup) enableRestarts() { s.restarts.Store(true) }

// run starts the programs in order, and stops them in reverse order when ctx ends.
func (s *programGroup) run(ctx context.Context, programs []program) error {
	failed := make(chan error, len(programs))
	wait := func(until <-chan time.Time) (over bool, err error) {
		select {
		case <-ctx.Done():
			return true, nil
		case err := <-failed:
			return true, err
		case <-until:
			return false, nil
		}
	}
	for _, p := range programs {
		if p.before != nil {
			if err := p.before(ctx); err != nil {
				return err
			}
		}
		lifetime, end := context.WithCancel(context.WithoutCancel(ctx))
		ended := make(chan struct{})
		go func() {
			defer close(ended)
			if err := s.keepRunning(lifetime, p); err != nil {
				failed <- err
			}
		}()
		defer func() {
			end()
			<-ended
		}()
		for !p.Serving() {
			if over, err := wait(time.After(probeInterval)); over {
				return err
			}
		}
	}
	_, err := wait(nil)
	return err
}

func (s *programGroup) keepRunning(ctx context.Context, p program) error {
	// Pdeathsig fires when the thread that forked exits, so this goroutine keeps its thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	log := openLog(s.logDir, p.name)
	defer log.Close()

	for backoff := time.Duration(0); ; backoff = min(max(2*backoff, firstBackoff), maxBackoff) {
		started, output := time.Now(), &recorder{log: log}
		result := s.runOnce(ctx, p, output)
		if ctx.Err() != nil {
			return nil
		}
		if !s.restarts.Load() {
			return fmt.Errorf("%s could not start (%s); its log is %s\n%s",
				p.name, result, logPath(s.logDir, p.name), output.lastLines())
		}
		if time.Since(started) > steadyAge {
			backoff = 0
		}
		slog.Warn("restarting", "program", p.name, "ended", result, "after", backoff)
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(backoff):
		}
	}
}

// runOnce runs a program until it ends or ctx does, and says how it ended.
func (s *programGroup) runOnce(ctx context.Context, p program, output io.Writer) string {
	cmd := exec.Command(p.Args[0], p.Args[1:]...)
	cmd.Dir, cmd.Env = "/", slices.Clone(p.Env)
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = output, output, drainTime
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: p.User, Pdeathsig: syscall.SIGKILL, Setpgid: true}
	if err := cmd.Start(); err != nil {
		return err.Error()
	}
	defer writePID(s.pidDir, p.name, cmd.Process.Pid)()
	defer context.AfterFunc(ctx, func() {
		_ = cmd.Process.Signal(syscall.SIGTERM)
		time.AfterFunc(gracePeriod, func() { _ = cmd.Process.Kill() })
	})()
	_ = cmd.Wait()
	return cmd.ProcessState.String()
}

// writePID writes dir/NAME.pid and returns what removes it. A full disk must not
// keep a program from running, so a failure is only logged.
func writePID(dir, name string, pid int) (remove func()) {
	path := filepath.Join(dir, name+".pid")
	if err := renameio.WriteFile(path, []byte(strconv.Itoa(pid)+"\n"), 0o644); err != nil {
		slog.Warn("write a pid file", "error", err)
	}
	return func() { _ = os.Remove(path) }
}
