package hostsetup

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/cmd/coppice/internal/stack/mounts"
)

const reapTimeout = 5 * time.Minute

// DestroySandboxes destroys every sandbox. The services must have stopped.
func DestroySandboxes(s *stack.Stack) error {
	if !s.MayHaveSandboxes() {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), reapTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, s.InstalledPath(stack.Node.Program()), "--config", s.PrivatePath(stack.Node, "config.yaml"), "--reap")
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "TMPDIR=" + s.PrivatePath(stack.Node, "tmp"), "COPPICE__METRICS__LISTEN=unix:" + s.MetricsSocket(stack.Node)}
	// Its own process group keeps Ctrl-C from interrupting it.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.WaitDelay = time.Second
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("destroy the sandboxes: %w\n%s", err, bytes.TrimSpace(output))
	}
	return os.Remove(s.StartedMarker())
}

// Teardown undoes Prepare. It also works after a partial Prepare, and after a reboot.
func Teardown(s *stack.Stack) error {
	if err := s.Volume().Release(); err != nil {
		return err
	}
	if err := mounts.RemoveTree(s.RuntimeDir); err != nil {
		return err
	}
	for _, v := range stack.Services {
		_ = os.Remove(s.DataPath("run", v.Name+".pid"))
	}
	_ = os.Remove(s.DataPath("run", "supervisor.pid"))
	// This fails while other stacks run.
	_ = syscall.Rmdir(filepath.Dir(s.RuntimeDir))
	return nil
}
