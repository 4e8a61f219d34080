package cli

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"golang.org/x/term"
	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// terminalSize is the user's terminal's, or else zero, which picks the default.
func terminalSize() *coppicev1.TerminalSize {
	for _, file := range []*os.File{os.Stdout, os.Stdin} {
		if columns, rows, err := term.GetSize(int(file.Fd())); err == nil {
			return &coppicev1.TerminalSize{Columns: uint32(columns), Rows: uint32(rows)}
		}
	}
	return &coppicev1.TerminalSize{}
}

// lendTerminal gives the process every key and every change of size, until the
// returned function is called.
func (f *foreground) lendTerminal(ctx context.Context) (restore func()) {
	resized := make(chan os.Signal, 1)
	signal.Notify(resized, syscall.SIGWINCH)
	go f.followSize(ctx, resized)

	stdin := int(os.Stdin.Fd())
	before, err := term.MakeRaw(stdin)
	if err != nil { // not a terminal
		return func() {}
	}
	return func() { _ = term.Restore(stdin, before) }
}

func (f *foreground) followSize(ctx context.Context, resized <-chan os.Signal) {
	for told := f.process.GetCommand().GetTerminal(); ; {
		if size := terminalSize(); size.GetColumns() > 0 && !proto.Equal(size, told) {
			// A missed resize is not worth ending a shell for.
			_, _ = f.client.Processes.ResizeTerminal(ctx, &coppicev1.ResizeTerminalRequest{Session: f.session, ProcessId: f.process.GetId(), Size: size})
		}
		select {
		case <-resized:
			told = nil
		case <-ctx.Done():
			return
		}
	}
}
