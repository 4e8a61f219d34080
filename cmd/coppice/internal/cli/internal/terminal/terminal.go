// Package terminal hides how Unix terminals and Windows consoles differ.
package terminal

import (
	"context"
	"os"

	"golang.org/x/term"
)

// MakeRaw passes every key on to this program, including Ctrl-C, until restore is called. It
// does nothing if standard input is not a terminal.
func MakeRaw() (restore func()) {
	stdin := int(os.Stdin.Fd())
	before, err := term.MakeRaw(stdin)
	if err != nil {
		return func() {}
	}
	restoreRest := finishRaw()
	return func() {
		restoreRest()
		_ = term.Restore(stdin, before)
	}
}

// Resized delivers a value after each change of the terminal's size, until ctx ends.
func Resized(ctx context.Context) <-chan struct{} {
	resized := make(chan struct{}, 1)
	watchSize(ctx, func() {
		select {
		case resized <- struct{}{}:
		default: // The receiver has yet to handle the last change, and will see this one too.
		}
	})
	return resized
}
