package stack

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"syscall"
	"time"

	"github.com/gofrs/flock"

	"github.com/coppice/coppice/cmd/coppice/internal/stack/supervisor"
	"github.com/coppice/coppice/internal/pluginhost"
)

// stopTime is longer than the supervisor can take to stop every service.
const stopTime = 2 * time.Minute

// supervise is the supervisor process. Its launcher sends a byte on standard input
// once the stack is ready, and reads from standard output why it is not.
func (s *stack) supervise(ctx context.Context) error {
	log := supervisor.OpenLog(s.data("log"), "supervisor")
	defer log.Close()
	slog.SetDefault(slog.New(slog.NewTextHandler(log, nil)))
	if conf, _ := s.effective(); conf.LogFormat == "json" {
		slog.SetDefault(slog.New(slog.NewJSONHandler(log, nil)).With("service", "supervisor"))
	}
	err := s.runServices(ctx)
	if err != nil {
		slog.Error("stopped", "error", err)
		fmt.Fprint(s.stdout, err)
	}
	return err
}

func (s *stack) runServices(ctx context.Context) error {
	ids, err := s.readIdentity()
	if err != nil {
		return err
	}
	conf, err := s.effective()
	if err != nil {
		return err
	}
	for _, path := range []string{s.dataLock(), s.runtimeLock()} {
		lock := flock.New(path)
		if _, err := lock.TryLockContext(ctx, pollTime); err != nil {
			return err
		}
		defer lock.Close()
	}
	if err := os.WriteFile(s.runtimeLock(), []byte(strconv.Itoa(os.Getpid())), 0o600); err != nil {
		return err
	}
	defer supervisor.WritePID(s.data("run"), "supervisor", os.Getpid())()

	ctx, abandon := context.WithCancel(ctx)
	defer abandon()
	keeper := supervisor.Supervisor{LogDir: s.data("log"), PIDDir: s.data("run")}
	go func() {
		if _, err := os.Stdin.Read(make([]byte, 1)); err != nil {
			abandon()
			return
		}
		keeper.Settle()
	}()
	if conf.Metrics.Listen != "" {
		metrics, err := s.serveMetrics(conf)
		if err != nil {
			return err
		}
		defer metrics.Close()
	}
	var programs []supervisor.Program
	for _, v := range s.servicesOf(conf) {
		program := s.program(v, ids, conf)
		if conf.Metrics.Listen != "" {
			program.Env = append(program.Env, "COPPICE__METRICS__LISTEN=unix:"+s.metricsSocket(v))
		}
		programs = append(programs, program)
	}
	return keeper.Run(ctx, programs)
}

// errStopped is why a supervisor ended when it was asked to.
var errStopped = errors.New("the stack was stopped")

// launch starts a supervisor and waits until ready returns. If either fails, the
// services are stopped again. Otherwise life ends when the supervisor does, with
// the reason as its cause. A tied supervisor dies with this process.
func (s *stack) launch(ctx context.Context, tied bool, ready func(context.Context) error) (context.Context, error) {
	if err := os.WriteFile(s.startedMark(), nil, 0o644); err != nil {
		return nil, err
	}
	crashLog, err := os.OpenFile(supervisor.LogPath(s.data("log"), "supervisor"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer crashLog.Close()

	var complaint bytes.Buffer
	cmd := exec.Command(s.self, "supervise", "--data-dir", s.dataDir)
	cmd.Dir, cmd.Env = "/", append(pluginhost.AWSEnv(), "PATH="+os.Getenv("PATH"))
	cmd.Stdout, cmd.Stderr = &complaint, crashLog
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if tied {
		cmd.SysProcAttr.Pdeathsig = syscall.SIGKILL
	}
	settle, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	life, end := context.WithCancelCause(context.Background())
	go func() {
		// The parent-death signal fires when the thread that forked ends.
		runtime.LockOSThread()
		switch err := cmd.Run(); {
		case err == nil:
			end(errStopped)
		case complaint.Len() > 0:
			end(errors.New(complaint.String()))
		default:
			end(fmt.Errorf("the supervisor died: %w", err))
		}
	}()

	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(life, func() { cancel(context.Cause(life)) })()
	if err = ready(ctx); err == nil {
		_, err = io.WriteString(settle, "\n")
	}
	_ = settle.Close()
	if err != nil {
		<-life.Done()
		return nil, err
	}
	return life, nil
}

// stopServices ends the supervisor, which ends the services first.
func (s *stack) stopServices() error {
	if !s.running() {
		return nil
	}
	text, err := os.ReadFile(s.runtimeLock())
	if err != nil {
		return err
	}
	pid, err := strconv.Atoi(string(text))
	if err != nil {
		return fmt.Errorf("%s does not name the supervisor: %w", s.runtimeLock(), err)
	}
	process, err := os.FindProcess(pid)
	if err != nil {
		return err
	}
	for _, signal := range []os.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		_ = process.Signal(signal)
		for deadline := time.Now().Add(stopTime); time.Now().Before(deadline); time.Sleep(pollTime) {
			// It lets go of the lock just before it exits, and a zombie has no executable.
			if !s.running() && !exists(fmt.Sprintf("/proc/%d/exe", pid)) {
				return nil
			}
		}
	}
	return fmt.Errorf("the supervisor, process %d, does not stop", pid)
}
