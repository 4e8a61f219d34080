package process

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

	"golang.org/x/term"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/terminal"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// signalTimeout is how long a signal may take to reach its process.
	signalTimeout = 10 * time.Second
	// killAfter is the number of stop signals after which the process is killed.
	killAfter = 3
)

// foreground makes a process in a session act like a local one: its streams,
// signals, terminal and exit code become this program's.
type foreground struct {
	client  *client.Client
	session string
	signals chan os.Signal

	// attached is set if this program did not start the process. A signal or a closed pipe
	// then ends only this program.
	attached bool
	input    bool

	process *coppicev1.Process // nil until the server has reported it
	lost    atomic.Bool        // some output was lost
}

// newForeground takes over the stop signals for the rest of the program's life.
func newForeground(c *client.Client, session string) *foreground {
	f := &foreground{client: c, session: session, signals: make(chan os.Signal, killAfter)}
	signal.Notify(f.signals, command.StopSignals()...)
	signal.Ignore(syscall.SIGPIPE) // A write to a closed pipe then returns an error.
	return f
}

func (f *foreground) run(ctx context.Context, spec *coppicev1.Command, undo bool) error {
	f.input = spec.GetStdin()
	run := f.client.Run
	if undo {
		run = f.client.RunWithUndo
	}
	return f.follow(ctx, func(ctx context.Context, streams client.Streams) (client.Result, error) {
		return run(ctx, f.session, spec, streams)
	})
}

func (f *foreground) attach(ctx context.Context, process string, input bool) error {
	f.input, f.attached = input, true
	return f.follow(ctx, func(ctx context.Context, streams client.Streams) (client.Result, error) {
		return f.client.Attach(ctx, f.session, process, nil, streams)
	})
}

func (f *foreground) follow(ctx context.Context, stream func(context.Context, client.Streams) (client.Result, error)) error {
	exit, err := f.relay(ctx, stream)
	if err == nil {
		return f.exited(exit)
	}
	_, interrupted := errors.AsType[command.ExitCode](err)
	_, remote := status.FromError(err)
	if f.process == nil || interrupted {
		return err
	}
	if command.IsUnreachable(err) {
		return fmt.Errorf("%w\nthe process may still be running: see `coppice attach %s %s`", err, f.session, f.process.GetId())
	}
	if !remote && !f.attached && !f.hasExited(ctx) {
		// Local input or output failed, so nobody else would end the process. SIGHUP, unlike
		// SIGKILL, spares the daemons that it has started.
		if err := f.signal(ctx, syscall.SIGHUP); err != nil {
			output.Warn("%v", err)
		}
	}
	if terminal.IsBrokenPipe(err) {
		return command.Signaled(syscall.SIGPIPE)
	}
	return err
}

// hasExited reports whether only the command's descendants are left, such as a server that it started.
func (f *foreground) hasExited(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, signalTimeout)
	defer cancel()
	response, _ := f.client.Processes.GetProcess(ctx, &coppicev1.GetProcessRequest{Session: f.session, ProcessId: f.process.GetId()})
	return response.GetProcess().GetExit() != nil
}

// relay connects the process to this program until it ends. The stream runs in its own
// goroutine, so that signals are handled even while standard output is blocked.
func (f *foreground) relay(ctx context.Context, stream func(context.Context, client.Streams) (client.Result, error)) (*coppicev1.Exit, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	waiting := output.StartProgress("waiting for " + f.session)
	defer waiting.Stop()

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
				<-ready // Hold the output back until the terminal is set up.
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
			waiting.Stop()
			spec := f.process.GetCommand()
			if f.input && f.attached && !spec.GetStdin() && spec.GetTerminal() == nil {
				return nil, errors.New("the process takes no input: attach without -i, or start it with `exec -d -i`")
			}
			if spec.GetTerminal() != nil && (f.input || !f.attached) {
				defer f.attachTerminal(ctx)()
			}
			go command.AnnounceHeldRequests(ctx, f.client, f.session)
			close(ready)
			overdue = nil
		case pending = <-f.signals:
			if count++; f.attached || f.process == nil && (count >= killAfter || command.WasHeld()) {
				return nil, command.Signaled(pending)
			}
			if count >= killAfter {
				if err := f.signal(ctx, syscall.SIGKILL); err != nil {
					return nil, err
				}
				return nil, command.Signaled(syscall.SIGKILL)
			}
			if f.process == nil { // The process may have started anyway, so wait for its id.
				overdue = time.After(signalTimeout)
			}
		case <-overdue:
			return nil, command.Signaled(pending)
		}
		if pending != nil && f.process != nil {
			if err := f.signal(ctx, pending.(syscall.Signal)); err != nil {
				output.Warn("%v", err)
				return nil, command.ExitCoppiceFailed
			}
			pending = nil
		}
	}
}

func (f *foreground) stdin() io.Reader {
	if !f.input {
		return nil
	}
	return terminal.Stdin()
}

func (f *foreground) reportGap(gap *coppicev1.Gap) {
	f.lost.Store(true)
	output.Warn("%v", &client.GapError{StdoutBytes: gap.GetStdoutBytes(), StderrBytes: gap.GetStderrBytes()})
}

func (f *foreground) signal(ctx context.Context, sig syscall.Signal) error {
	ctx, cancel := context.WithTimeout(ctx, signalTimeout)
	defer cancel()
	_, err := f.client.Processes.SignalProcess(ctx,
		&coppicev1.SignalProcessRequest{Session: f.session, ProcessId: f.process.GetId(), Signal: uint32(sig)})
	if code := status.Code(err); err == nil || code == codes.NotFound || code == codes.FailedPrecondition {
		return nil // A process that has just ended needs no signal.
	}
	return fmt.Errorf("%w\nthe process may still be running: end it with `coppice kill %s %s`", err, f.session, f.process.GetId())
}

// exited converts the process's exit into this program's.
func (f *foreground) exited(exit *coppicev1.Exit) error {
	code := exit.GetCode()
	if exit.GetOutputContinues() && !f.attached {
		output.Warn("processes that the command started are still writing: while the session lasts, `coppice attach %s %s` shows all of the output", f.session, f.process.GetId())
	}
	switch exit.GetReason() {
	case coppicev1.ExitReason_EXIT_REASON_TIMED_OUT:
		output.Warn("the command was killed at its timeout")
		return command.ExitTimedOut
	case coppicev1.ExitReason_EXIT_REASON_OUT_OF_MEMORY:
		output.Warn("the command was killed because the session ran out of memory: create one with more --memory")
	}
	switch {
	case code < 0 || code > 255: // The system would truncate it, perhaps to zero.
		return fmt.Errorf("the sandbox reported the impossible exit code %d", code)
	case code == 0 && f.lost.Load() && !f.attached:
		return command.ExitCoppiceFailed
	}
	return command.ExitCode(code)
}

// terminalSize returns the size of the user's terminal. Without one it is zero, which selects
// the default.
func terminalSize() *coppicev1.TerminalSize {
	for _, file := range []*os.File{os.Stdout, os.Stdin} {
		if columns, rows, err := term.GetSize(int(file.Fd())); err == nil {
			return &coppicev1.TerminalSize{Columns: uint32(columns), Rows: uint32(rows)}
		}
	}
	return &coppicev1.TerminalSize{}
}

// attachTerminal passes every key and every change of size to the process, until restore is
// called.
func (f *foreground) attachTerminal(ctx context.Context) (restore func()) {
	go f.followSize(ctx, terminal.Resized(ctx))
	return terminal.MakeRaw()
}

func (f *foreground) followSize(ctx context.Context, resized <-chan struct{}) {
	for sent := f.process.GetCommand().GetTerminal(); ; {
		if size := terminalSize(); size.GetColumns() > 0 && !proto.Equal(size, sent) {
			// A missed resize is not worth ending a shell for.
			_, _ = f.client.Processes.ResizeTerminal(ctx, &coppicev1.ResizeTerminalRequest{Session: f.session, ProcessId: f.process.GetId(), Size: size})
		}
		select {
		case <-resized:
			sent = nil
		case <-ctx.Done():
			return
		}
	}
}
