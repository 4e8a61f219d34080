package terminal

import (
	"context"
	"errors"
	"io"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/windows"
	"golang.org/x/term"
)

const (
	// sizeInterval is how often the size is polled, because Windows has no SIGWINCH.
	sizeInterval = 250 * time.Millisecond
	ctrlZ        = 0x1a
)

// raw is set while the console is in raw mode.
var raw atomic.Bool

// EnableEscapes has the console interpret escape sequences, until restore is called.
func EnableEscapes() (restore func()) {
	return addOutputMode(windows.ENABLE_PROCESSED_OUTPUT | windows.ENABLE_VIRTUAL_TERMINAL_PROCESSING)
}

// SupportsEscapes reports whether a console interprets escape sequences. A legacy one cannot.
func SupportsEscapes(console *os.File) bool {
	var mode uint32
	return windows.GetConsoleMode(windows.Handle(console.Fd()), &mode) == nil && mode&windows.ENABLE_VIRTUAL_TERMINAL_PROCESSING != 0
}

// Stdin returns standard input. In raw mode it delivers Ctrl-Z as a key, where os.Stdin
// reports the end of the input.
func Stdin() io.Reader { return keyReader{} }

type keyReader struct{}

func (keyReader) Read(p []byte) (int, error) {
	n, err := os.Stdin.Read(p)
	if errors.Is(err, io.EOF) && raw.Load() {
		return copy(p, []byte{ctrlZ}), nil
	}
	return n, err
}

// IsBrokenPipe reports whether a write failed because the reader has closed the pipe.
func IsBrokenPipe(err error) bool {
	return errors.Is(err, windows.ERROR_BROKEN_PIPE) || errors.Is(err, windows.ERROR_NO_DATA)
}

// finishRaw keeps a line feed from also returning the carriage, as on a raw Unix terminal.
// term.MakeRaw changes only the input.
func finishRaw() (restore func()) {
	raw.Store(true)
	restoreOutput := addOutputMode(windows.DISABLE_NEWLINE_AUTO_RETURN)
	return func() {
		restoreOutput()
		raw.Store(false)
	}
}

// addOutputMode sets mode bits on whichever of standard output and error is a console.
func addOutputMode(bits uint32) (restore func()) {
	// Both may be the same console, so both modes are read before either is changed.
	before := map[windows.Handle]uint32{}
	for _, console := range []windows.Handle{windows.Stdout, windows.Stderr} {
		var mode uint32
		if windows.GetConsoleMode(console, &mode) == nil {
			before[console] = mode
		}
	}
	set := func(bits uint32) {
		for console, mode := range before {
			_ = windows.SetConsoleMode(console, mode|bits) // A legacy console refuses, and stays as it is.
		}
	}
	set(bits)
	return func() { set(0) }
}

func watchSize(ctx context.Context, changed func()) {
	size := func() [2]int {
		columns, rows, _ := term.GetSize(int(os.Stdout.Fd()))
		return [2]int{columns, rows}
	}
	last := size()
	go func() {
		for ticks := time.Tick(sizeInterval); ; {
			select {
			case <-ticks:
			case <-ctx.Done():
				return
			}
			if now := size(); now != last {
				last = now
				changed()
			}
		}
	}()
}
