package stack

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"github.com/coppice/coppice/cmd/coppice/internal/stack/host"
	"github.com/coppice/coppice/cmd/coppice/internal/stack/mounts"
	"github.com/coppice/coppice/internal/config"
)

const (
	// outageTime is how long the API may be away, as it is while a service restarts.
	outageTime = 10 * time.Second
	reapTime   = 5 * time.Minute
)

func (s *stack) down(ctx context.Context, force bool) error {
	if !exists(s.runtimeDir) && !held(s.data("run", "command.lock")) {
		return s.checkNotAliased()
	}
	if _, err := host.Root(); err != nil {
		return err
	}
	if err := s.checkNotApart(); err != nil {
		return err
	}
	if exists(s.dataDir) {
		release, err := s.takeTurn(ctx)
		if err != nil {
			return err
		}
		defer release()
	}

	live := s.running() || s.mayHaveSandboxes()
	if live {
		if err := s.saveSessions(ctx); err != nil {
			if !force || ctx.Err() != nil {
				return fmt.Errorf("%w\nThe stack was not taken down. Run `coppice down` again, or with --force to keep these sessions' disks and lose their processes", err)
			}
			s.say("%v\nGoing on, because of --force.", err)
		}
	}
	if err := s.stopServices(); err != nil {
		return err
	}
	reapErr := s.reap()
	if reapErr != nil && !force {
		return reapErr
	}
	if err := errors.Join(reapErr, s.dismantle()); err != nil {
		return err
	}
	if live {
		s.say("Coppice is down.")
	}
	return nil
}

// saveSessions takes every session off the stack's node, bringing the services back for
// that if the supervisor has died.
func (s *stack) saveSessions(ctx context.Context) error {
	conf, err := s.effective()
	if err != nil || !s.runs(conf, node) {
		return err
	}
	// A supervisor that was just killed holds its lock for a moment longer.
	if s.running() {
		if err := s.vacate(ctx, conf); err == nil || s.running() || ctx.Err() != nil {
			return err
		}
	}
	s.say("The services are not running; starting them to suspend the sessions.")
	began := time.Now()
	if _, err := s.launch(ctx, false, func(ctx context.Context) error {
		_, err := s.awaitNode(ctx, began, minReadyTime, isReporting)
		return err
	}); err != nil {
		return err
	}
	return s.vacate(ctx, conf)
}

// vacate moves or suspends every session of the stack's node, which is running.
func (s *stack) vacate(ctx context.Context, conf config.Config) error {
	if conf.Fleet.Joined() {
		return s.leave(ctx, false)
	}
	api, err := s.connect(outageTime)
	if err != nil {
		return err
	}
	defer api.Close()
	return suspendAll(ctx, api, s.say)
}

// reap destroys every sandbox. The services must have stopped.
func (s *stack) reap() error {
	if !s.mayHaveSandboxes() {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), reapTime)
	defer cancel()
	cmd := exec.CommandContext(ctx, s.installed(node.executable()), "--config", s.private(node, "config.yaml"), "--reap")
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "TMPDIR=" + s.private(node, "tmp"), "COPPICE__METRICS__LISTEN=unix:" + s.metricsSocket(node)}
	// Ctrl-C must not cut it short.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.WaitDelay = time.Second
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("destroy the sandboxes: %w\n%s", err, bytes.TrimSpace(output))
	}
	return os.Remove(s.startedMark())
}

// dismantle undoes prepare, however far that got, and also after a reboot.
func (s *stack) dismantle() error {
	if err := s.volume().Release(); err != nil {
		return err
	}
	if err := mounts.RemoveTree(s.runtimeDir); err != nil {
		return err
	}
	for _, v := range services {
		_ = os.Remove(s.data("run", v.name+".pid"))
	}
	_ = os.Remove(s.data("run", "supervisor.pid"))
	// This fails while other stacks run.
	_ = syscall.Rmdir(filepath.Dir(s.runtimeDir))
	return nil
}
