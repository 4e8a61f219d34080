package process

import (
	"context"
	"crypto/rand"
	_ "embed"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// shellHook makes bash print a mark before each command, and wait for hookSignal.
//
//go:embed shell_hook.bash
var shellHook string

const (
	loginShell = `command -v bash >/dev/null && exec bash -l; exec sh -l`
	// hookedShell hands bash the hook through a pipe, since a file would change the
	// disk. A login shell reads $ENV only in POSIX mode.
	hookedShell = `command -v bash >/dev/null && exec bash -c "$COPPICE_HOOK_START"; exec sh -l`
	hookStart   = `ENV=/dev/fd/3 exec bash --posix -l 3< <(printf %s "$COPPICE_HOOK")`

	nonceVariable = "COPPICE_HOOK_NONCE"

	// hookSignal tells the hook to go on. A reply through the terminal would get mixed with
	// typed-ahead input. The shell's jobs get the signal too, but ignore it by default.
	hookSignal = "URG"
	// markTimeout is shorter than the hook's wait, so that a late signal cannot release the next command.
	markTimeout = 15 * time.Second
)

func shellCommand() *cobra.Command {
	flags := commandFlags{input: true}
	var undo bool
	cmd := &cobra.Command{
		Use: "shell ID", Short: "Open a shell in a session", Args: command.Args(1, 1),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			script := loginShell
			if flags.terminal = term.IsTerminal(int(os.Stdin.Fd())); flags.terminal && undo {
				script = hookedShell
				flags.env["COPPICE_HOOK_START"], flags.env["COPPICE_HOOK"], flags.env[nonceVariable] = hookStart, shellHook, rand.Text()
			}
			spec, err := flags.spec([]string{"/bin/sh", "-c", script})
			if err != nil {
				return err
			}
			return newForeground(c, args[0]).run(ctx, spec, undo)
		}),
	}
	flags.addIdentity(cmd)
	flags.addEnv(cmd)
	cmd.Flags().BoolVar(&undo, "undo", true, "snapshot the disk before each command, so that it can be undone")
	return cmd
}

// serveHook removes a hooked shell's marks from its output. If this program supplies the input,
// it also creates an undo point for each mark.
func (f *foreground) serveHook(ctx context.Context, process *coppicev1.Process, stdout *markFilter) {
	nonce := process.GetCommand().GetEnv()[nonceVariable]
	if nonce == "" {
		return
	}
	stdout.start = []byte(markStart + nonce + ";")
	if f.attached {
		stdout.replayed = process.GetStdoutOffset()
	}
	stdout.onMark = func(line string) {
		if !f.input {
			return
		}
		if err := f.markCommand(ctx, process, line); err != nil {
			// The terminal is raw, so the line needs its own carriage return.
			output.Warn("this command cannot be undone by itself: %v", err)
			fmt.Fprint(os.Stderr, "\r")
		}
	}
}

// markCommand creates the undo point, and lets the command run even if that fails. Otherwise a
// full disk would lock the user out of the shell that could clear it.
func (f *foreground) markCommand(ctx context.Context, process *coppicev1.Process, line string) error {
	marking, cancel := context.WithTimeout(ctx, markTimeout)
	defer cancel()
	if line = strings.TrimSpace(strings.ToValidUTF8(line, "\uFFFD")); line == "" {
		line = "(a line kept out of the shell's history)"
	}
	_, err := f.client.Snapshots.MarkCommand(marking, &coppicev1.MarkCommandRequest{Session: f.session, Command: line})

	answering, cancel := context.WithTimeout(ctx, signalTimeout)
	defer cancel()
	// If this fails, the hook times out and tells the user itself.
	_, _ = f.client.Processes.SignalProcess(answering,
		&coppicev1.SignalProcessRequest{Session: f.session, ProcessId: process.GetId(), Signal: parseSignal(hookSignal)})
	return err
}
