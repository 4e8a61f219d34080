//go:build unix

package terminal

import (
	"context"
	"errors"
	"io"
	"os"
	"os/signal"
	"syscall"
)

// EnableEscapes does nothing, because Unix terminals always interpret escape sequences.
func EnableEscapes() (restore func()) { return func() {} }

// SupportsEscapes reports whether a terminal interprets escape sequences.
func SupportsEscapes(*os.File) bool { return true }

// Stdin returns standard input.
func Stdin() io.Reader { return os.Stdin }

// IsBrokenPipe reports whether a write failed because the reader has closed the pipe.
func IsBrokenPipe(err error) bool { return errors.Is(err, syscall.EPIPE) }

// finishRaw has nothing to do, because one mode covers both input and output.
func finishRaw() (restore func()) { return func() {} }

func watchSize(ctx context.Context, changed func()) {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGWINCH)
	go func() {
		defer signal.Stop(signals)
		for {
			select {
			case <-signals:
				changed()
			case <-ctx.Done():
				return
			}
		}
	}()
}
