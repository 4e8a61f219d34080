package cli

import (
	"context"
	"os"
	"os/signal"
	"syscall"
)

// stopSignals are those that ask a program to end. Under nohup, SIGHUP does not.
func stopSignals() []os.Signal {
	if signal.Ignored(syscall.SIGHUP) {
		return []os.Signal{syscall.SIGINT, syscall.SIGTERM}
	}
	return []os.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP}
}

func signaled(sig os.Signal) exitCode {
	return exitCode(exitSignaled + int(sig.(syscall.Signal)))
}

// interruptible returns a context that a signal ends, with an exitCode as the
// cause. A second signal ends the program at once.
func interruptible(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, stopSignals()...)
	go func() {
		defer signal.Stop(signals)
		select {
		case sig := <-signals:
			cancel(signaled(sig))
		case <-ctx.Done():
		}
	}()
	return ctx, func() { cancel(nil) }
}
