package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"sync/atomic"
	"syscall"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// signalLimit is how long a signal may take to reach its process.
	signalLimit = 10 * time.Second
	// killAfter is how many signals it takes to kill a process that heeds none.
	killAfter = 3
)

// foreground makes a process in a session act like a local one: its streams,
// signals, terminal and exit code become this program's.
type foreground struct {
	client  *client.Client
	session string
	signals chan os.Signal

	// watching says that the process is somebody else's, so that a signal or a
	// closed pipe ends only this program.
	watching bool
	input    bool

	process *coppicev1.Process // nil until the server has named it
	lost    atomic.Bool        // some output went missing
}

// newForeground takes over the program's signals for good.
func newForeground(c *client.Client, session string) *foreground {
	f := &foreground{client: c, session: session, signals: make(chan os.Signal, killAfter)}
	signal.Notify(f.signals, stopSignals()...)
	signal.Ignore(syscall.SIGPIPE) // a closed pipe is then an error to act on
	return f
}

func (f *foreground) run(ctx context.Context, command *coppicev1.Command, undo bool) error {
	f.input = command.GetStdin()
	run := f.client.Run
	if undo {
		run = f.client.RunWithUndo
	}
	return f.follow(ctx, func(ctx context.Context, streams client.Streams) (client.Result, error) {
		return run(ctx, f.session, command, streams)
	})
}

func (f *foreground) attach(ctx context.Context, process string, input bool) error {
	f.input, f.watching = input, true
	return f.follow(ctx, func(ctx context.Context, streams client.Streams) (client.Result, error) {
		return f.client.Attach(ctx, f.session, process, nil, streams)
	})
}

func (f *foreground) follow(ctx context.Context, stream func(context.Context, client.Streams) (client.Result, error)) error {
	exit, err := f.relay(ctx, stream)
	if err == nil {
		return f.exited(exit)
	}
	_, interrupted := errors.AsType[exitCode](err)
	_, remote := status.FromError(err)
	if f.process == nil || interrupted {
		return err
	}
	if isUnreachable(err) {
		return fmt.Errorf("%w\nthe process may still be running: see `coppice attach %s %s`", err, f.session, f.process.GetId())
	}
	if !remote && !f.watching && !f.hasExited(ctx) {
		// Its input or output broke here, and nobody is left to end it. A kill would take its daemons too.
		if err := f.signal(ctx, syscall.SIGHUP); err != nil {
			warn("%v", err)
		}
	}
	if errors.Is(err, syscall.EPIPE) {
		return signaled(syscall.SIGPIPE)
	}
	return err
}

// hasExited reports whether only the command's descendants are left, such as a server that it started.
func (f *foreground) hasExited(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, signalLimit)
	defer cancel()
	response, _ := f.client.Processes.GetProcess(ctx, &coppicev1.GetProcessRequest{Session: f.session, ProcessId: f.process.GetId()})
	return response.GetProcess().GetExit() != nil
}

// relay serves the process until it ends. The stream has a goroutine of its own,
// so that signals are heard even while standard output is blocked.
func (f *foreground) relay(ctx context.Context, stream func(context.Context, client.Streams) (client.Result, error)) (*coppicev1.Exit, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	waiting := startProgress("waiting for " + f.session)
	defer waiting.stop()

	found, ready, ended := make(chan *coppicev1.Process, 1), make(chan struct{}), make(chan error, 1)
	var result client.Result
	go func() {
		stdout := &markFilter{out: os.Stdout}
		var err error
		result, err = stream(ctx, client.Streams{
			Stdin: f.stdin(), Stdout: stdout, Stderr: os.Stderr,
			OnGap: func(gap *coppicev1.Gap) {
				stdout.skip(gap.GetStdoutBytes())
				f.reportGap(gap)
			},
			OnProcess: func(process *coppicev1.Process) {
				f.serveHook(ctx, process, stdout)
				found <- process
				<-ready // no output before the terminal is set up
			},
		})
		ended <- cmp.Or(err, stdout.flush())
	}()

	var pending os.Signal
	var overdue <-chan time.Time
	for count := 0; ; {
		select {
		case err := <-ended:
			return result.Exit, err
		case f.process = <-found:
			waiting.stop()
			command := f.process.GetCommand()
			if f.input && f.watching && !command.GetStdin() && command.GetTerminal() == nil {
				return nil, errors.New("the process takes no input: attach without -i, or start it with `exec -d -i`")
			}
			if command.GetTerminal() != nil && (f.input || !f.watching) {
				defer f.lendTerminal(ctx)()
			}
			go announceRequests(ctx, f.client, f.session)
			close(ready)
			overdue = nil
		case pending = <-f.signals:
			if count++; f.watching || f.process == nil && (count >= killAfter || wasHeld.Load()) {
				return nil, signaled(pending)
			}
			if count >= killAfter {
				if err := f.signal(ctx, syscall.SIGKILL); err != nil {
					return nil, err
				}
				return nil, signaled(syscall.SIGKILL)
			}
			if f.process == nil { // it may have started all the same
				overdue = time.After(signalLimit)
			}
		case <-overdue:
			return nil, signaled(pending)
		}
		if pending != nil && f.process != nil {
			if err := f.signal(ctx, pending.(syscall.Signal)); err != nil {
				warn("%v", err)
				return nil, exitCode(exitCoppiceFailed)
			}
			pending = nil
		}
	}
}

func (f *foreground) stdin() io.Reader {
	if !f.input {
		return nil
	}
	return os.Stdin
}

func (f *foreground) reportGap(gap *coppicev1.Gap) {
	f.lost.Store(true)
	warn("%v", &client.GapError{StdoutBytes: gap.GetStdoutBytes(), StderrBytes: gap.GetStderrBytes()})
}

func (f *foreground) signal(ctx context.Context, sig syscall.Signal) error {
	ctx, cancel := context.WithTimeout(ctx, signalLimit)
	defer cancel()
	_, err := f.client.Processes.SignalProcess(ctx,
		&coppicev1.SignalProcessRequest{Session: f.session, ProcessId: f.process.GetId(), Signal: uint32(sig)})
	if code := status.Code(err); err == nil || code == codes.NotFound || code == codes.FailedPrecondition {
		return nil // one that has just ended needs no signal
	}
	return fmt.Errorf("%w\nthe process may still be running: end it with `coppice kill %s %s`", err, f.session, f.process.GetId())
}

// exited turns the process's end into this program's.
func (f *foreground) exited(exit *coppicev1.Exit) error {
	code := exit.GetCode()
	if exit.GetOutputContinues() && !f.watching {
		warn("processes that the command started are still writing: while the session lasts, `coppice attach %s %s` shows all of the output", f.session, f.process.GetId())
	}
	switch exit.GetReason() {
	case coppicev1.ExitReason_EXIT_REASON_TIMED_OUT:
		warn("the command was killed at its timeout")
		return exitCode(exitTimedOut)
	case coppicev1.ExitReason_EXIT_REASON_OUT_OF_MEMORY:
		warn("the command was killed because the session ran out of memory: create one with more --memory")
	}
	switch {
	case code < 0 || code > 255: // the system would cut it down, perhaps to zero
		return fmt.Errorf("the sandbox reported the impossible exit code %d", code)
	case code == 0 && f.lost.Load() && !f.watching:
		return exitCode(exitCoppiceFailed)
	}
	return exitCode(code)
}
