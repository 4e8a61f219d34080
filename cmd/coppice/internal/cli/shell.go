package cli

import (
	"context"
	"crypto/rand"
	_ "embed"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// shellHook makes bash print a mark before each command, and wait for hookAnswer.
//
//go:embed shell_hook.bash
var shellHook string

const (
	loginShell = `command -v bash >/dev/null && exec bash -l; exec sh -l`
	// hookedShell hands bash the hook through a pipe, since a file would change the
	// disk. Only in POSIX mode does a login shell read a script of our choosing.
	hookedShell = `command -v bash >/dev/null && exec bash -c "$COPPICE_HOOK_START"; exec sh -l`
	hookStart   = `ENV=/dev/fd/3 exec bash --posix -l 3< <(printf %s "$COPPICE_HOOK")`

	nonceVariable = "COPPICE_HOOK_NONCE"

	// hookAnswer stays out of the terminal's input, where it would mix with what is
	// typed ahead. The shell's jobs get it too, and ignore it by default.
	hookAnswer = unix.SIGURG
	// markLimit is less than the hook waits, so that no answer is taken for the next command's.
	markLimit = 15 * time.Second
)

func shellCommand() *cobra.Command {
	flags := commandFlags{input: true}
	var undo bool
	command := &cobra.Command{
		Use: "shell ID", Short: "Open a shell in a session", Args: arguments(1, 1),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			script := loginShell
			if flags.terminal = term.IsTerminal(int(os.Stdin.Fd())); flags.terminal && undo {
				script = hookedShell
				flags.env["COPPICE_HOOK_START"], flags.env["COPPICE_HOOK"], flags.env[nonceVariable] = hookStart, shellHook, rand.Text()
			}
			spec, err := flags.command([]string{"/bin/sh", "-c", script})
			if err != nil {
				return err
			}
			return newForeground(c, args[0]).run(ctx, spec, undo)
		}),
	}
	flags.addIdentity(command)
	flags.addEnv(command)
	command.Flags().BoolVar(&undo, "undo", true, "snapshot the disk before each command, so that it can be undone")
	return command
}

// serveHook takes a hooked shell's marks out of its output, and answers them for
// whoever types.
func (f *foreground) serveHook(ctx context.Context, process *coppicev1.Process, stdout *markFilter) {
	nonce := process.GetCommand().GetEnv()[nonceVariable]
	if nonce == "" {
		return
	}
	stdout.start = []byte(markStart + nonce + ";")
	if f.watching {
		stdout.replayed = process.GetStdoutOffset()
	}
	stdout.onMark = func(line string) {
		if !f.input {
			return
		}
		if err := f.markCommand(ctx, process, line); err != nil {
			// The terminal is raw, so the line needs its own carriage return.
			warn("this command cannot be undone by itself: %v", err)
			fmt.Fprint(os.Stderr, "\r")
		}
	}
}

// markCommand lets the command run even without its point: a full disk must not
// lock out the shell that could clear it.
func (f *foreground) markCommand(ctx context.Context, process *coppicev1.Process, line string) error {
	marking, cancel := context.WithTimeout(ctx, markLimit)
	defer cancel()
	if line = strings.TrimSpace(strings.ToValidUTF8(line, "\uFFFD")); line == "" {
		line = "(a line kept out of the shell's history)"
	}
	_, err := f.client.Snapshots.MarkCommand(marking, &coppicev1.MarkCommandRequest{Session: f.session, Command: line})

	answering, cancel := context.WithTimeout(ctx, signalLimit)
	defer cancel()
	// A hook that gets no answer says so itself.
	_, _ = f.client.Processes.SignalProcess(answering,
		&coppicev1.SignalProcessRequest{Session: f.session, ProcessId: process.GetId(), Signal: uint32(hookAnswer)})
	return err
}
