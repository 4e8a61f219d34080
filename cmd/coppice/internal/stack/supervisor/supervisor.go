// Package supervisor keeps programs running, with a bounded log and a pid file
// for each. They die with the supervisor.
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
)

const (
	// A program that dies younger than steadyAge twice running is in a crash loop.
	steadyAge    = 2 * time.Second
	firstBackoff = 50 * time.Millisecond
	maxBackoff   = 5 * time.Second

	// stopTime is how long a program gets between SIGTERM and SIGKILL.
	stopTime = 20 * time.Second
	// drainTime is how long a dead program's children may go on writing its log.
	drainTime = 100 * time.Millisecond
	probeTime = 10 * time.Millisecond
)

// Program is something to keep running.
type Program struct {
	Name string
	Args []string
	Env  []string
	// User is nil to run as the supervisor does.
	User *syscall.Credential
	// Prepare, if set, runs before the first start.
	Prepare func(context.Context) error
	// Serving reports whether the programs after this one can start.
	Serving func() bool
}

// Supervisor runs one list of programs.
type Supervisor struct {
	LogDir, PIDDir string

	settled atomic.Bool
}

// Settle ends the start. Until then a program that exits fails Run; from then on
// it is started again.
func (s *Supervisor) Settle() { s.settled.Store(true) }

// Run starts the programs in order, and stops them in reverse when ctx ends.
func (s *Supervisor) Run(ctx context.Context, programs []Program) error {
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
	for _, program := range programs {
		if program.Prepare != nil {
			if err := program.Prepare(ctx); err != nil {
				return err
			}
		}
		life, end := context.WithCancel(context.WithoutCancel(ctx))
		ended := make(chan struct{})
		go func() {
			defer close(ended)
			if err := s.keep(life, program); err != nil {
				failed <- err
			}
		}()
		defer func() {
			end()
			<-ended
		}()
		for !program.Serving() {
			if over, err := wait(time.After(probeTime)); over {
				return err
			}
		}
	}
	_, err := wait(nil)
	return err
}

func (s *Supervisor) keep(ctx context.Context, program Program) error {
	// The parent-death signal fires when the thread that forked ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	log := OpenLog(s.LogDir, program.Name)
	defer log.Close()

	for backoff := time.Duration(0); ; backoff = min(max(2*backoff, firstBackoff), maxBackoff) {
		born, output := time.Now(), &recorder{log: log}
		ending := s.runOnce(ctx, program, output)
		if ctx.Err() != nil {
			return nil
		}
		if !s.settled.Load() {
			return fmt.Errorf("%s could not start (%s); its log is %s\n%s",
				program.Name, ending, LogPath(s.LogDir, program.Name), output.lastLines())
		}
		if time.Since(born) > steadyAge {
			backoff = 0
		}
		slog.Warn("restarting", "program", program.Name, "ended", ending, "after", backoff)
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(backoff):
		}
	}
}

// runOnce runs a program until it ends or ctx does, and says how it ended.
func (s *Supervisor) runOnce(ctx context.Context, program Program, output io.Writer) string {
	cmd := exec.Command(program.Args[0], program.Args[1:]...)
	cmd.Dir, cmd.Env = "/", slices.Clone(program.Env)
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = output, output, drainTime
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: program.User, Pdeathsig: syscall.SIGKILL, Setpgid: true}
	if err := cmd.Start(); err != nil {
		return err.Error()
	}
	defer WritePID(s.PIDDir, program.Name, cmd.Process.Pid)()
	defer context.AfterFunc(ctx, func() {
		_ = cmd.Process.Signal(syscall.SIGTERM)
		time.AfterFunc(stopTime, func() { _ = cmd.Process.Kill() })
	})()
	_ = cmd.Wait()
	return cmd.ProcessState.String()
}

// WritePID writes dir/NAME.pid and returns what removes it. A full disk must not
// keep a program from running, so a failure is only logged.
func WritePID(dir, name string, pid int) (remove func()) {
	path := filepath.Join(dir, name+".pid")
	if err := renameio.WriteFile(path, []byte(strconv.Itoa(pid)+"\n"), 0o644); err != nil {
		slog.Warn("write a pid file", "error", err)
	}
	return func() { _ = os.Remove(path) }
}
