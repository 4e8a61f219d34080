package supervisor

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"syscall"
	"time"

	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/internal/pluginhost"
)

// stopTimeout is longer than the supervisor can take to stop every service.
const stopTimeout = 2 * time.Minute

// ErrStopped is the cause when a supervisor has exited because it was asked to.
var ErrStopped = errors.New("the stack was stopped")

// Launch starts a supervisor process and calls ready. If either fails, the services are stopped
// again. Otherwise the returned context ends when the supervisor exits, with the reason as its
// cause. A foreground supervisor is killed if this process dies.
func Launch(ctx context.Context, s *stack.Stack, foreground bool, ready func(context.Context) error) (context.Context, error) {
	if err := os.WriteFile(s.StartedMarker(), nil, 0o644); err != nil {
		return nil, err
	}
	crashLog, err := os.OpenFile(logPath(s.DataPath("log"), "supervisor"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer crashLog.Close()

	var failure bytes.Buffer
	cmd := exec.Command(s.Executable, "supervise", "--data-dir", s.DataDir)
	cmd.Dir, cmd.Env = "/", append(pluginhost.AWSEnv(), "PATH="+os.Getenv("PATH"))
	cmd.Stdout, cmd.Stderr = &failure, crashLog
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if foreground {
		cmd.SysProcAttr.Pdeathsig = syscall.SIGKILL
	}
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	lifetime, end := context.WithCancelCause(context.Background())
	go func() {
		// Pdeathsig fires when the thread that forked exits, so this goroutine keeps its thread.
		runtime.LockOSThread()
		switch err := cmd.Run(); {
		case err == nil:
			end(ErrStopped)
		case failure.Len() > 0:
			end(errors.New(failure.String()))
		default:
			end(fmt.Errorf("the supervisor died: %w", err))
		}
	}()

	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(lifetime, func() { cancel(context.Cause(lifetime)) })()
	if err = ready(ctx); err == nil {
		_, err = io.WriteString(stdin, "\n")
	}
	_ = stdin.Close()
	if err != nil {
		<-lifetime.Done()
		return nil, err
	}
	return lifetime, nil
}

// Stop ends the supervisor, if there is one. The supervisor stops the services first.
func Stop(s *stack.Stack) error {
	if !s.Running() {
		return nil
	}
	text, err := os.ReadFile(s.RuntimeLock())
	if err != nil {
		return err
	}
	pid, err := strconv.Atoi(string(text))
	if err != nil {
		return fmt.Errorf("%s does not name the supervisor: %w", s.RuntimeLock(), err)
	}
	process, err := os.FindProcess(pid)
	if err != nil {
		return err
	}
	for _, sig := range []os.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		_ = process.Signal(sig)
		for deadline := time.Now().Add(stopTimeout); time.Now().Before(deadline); time.Sleep(stack.PollInterval) {
			// The lock is released just before the exit, so wait for that too. A zombie has no exe link.
			if !s.Running() && !stack.Exists(fmt.Sprintf("/proc/%d/exe", pid)) {
				return nil
			}
		}
	}
	return fmt.Errorf("the supervisor, process %d, does not stop", pid)
}
