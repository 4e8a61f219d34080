package command

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"
)

// ExitCode is an error that ends the program with that code, and prints nothing.
type ExitCode int

func (c ExitCode) Error() string { return fmt.Sprint("exit code ", int(c)) }

// The exit codes of the program itself.
const (
	ExitFailed   ExitCode = 1
	ExitTimedOut ExitCode = 124
	// ExitCoppiceFailed replaces ExitFailed for commands that are marked RelaysExit.
	ExitCoppiceFailed ExitCode = 125
)

// RelaysExit is the annotation of commands that exit with the code of a process in a session.
const RelaysExit = "relays-exit"

// StopSignals lists the signals that ask the program to end. SIGHUP is left out under nohup.
func StopSignals() []os.Signal {
	if signal.Ignored(syscall.SIGHUP) {
		return []os.Signal{syscall.SIGINT, syscall.SIGTERM}
	}
	return []os.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP}
}

// Signaled is the exit code with which a shell reports a signal.
func Signaled(sig os.Signal) ExitCode {
	return ExitCode(128 + int(sig.(syscall.Signal)))
}

// Interruptible returns a context that ends on a stop signal, with an ExitCode as the cause. A
// second signal ends the program at once.
func Interruptible(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, StopSignals()...)
	go func() {
		defer signal.Stop(signals)
		select {
		case sig := <-signals:
			cancel(Signaled(sig))
		case <-ctx.Done():
		}
	}()
	return ctx, func() { cancel(nil) }
}
