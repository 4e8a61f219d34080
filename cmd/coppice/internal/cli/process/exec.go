package process

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/cliflag"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/session"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// createGrace is how long an interrupted `run` waits for the new session's id, to delete it.
	createGrace   = 30 * time.Second
	deleteTimeout = time.Minute

	exitsHelp = "It exits as the command does: 124 after --timeout, and 125 if Coppice failed.\n" +
		"SIGINT, SIGTERM and SIGHUP are passed on to the command, and the third kills it."
)

// commandFlags say how to run a command.
type commandFlags struct {
	input, terminal bool
	timeout         time.Duration
	user, cwd       string
	env             cliflag.Pairs
}

func (f *commandFlags) addIdentity(cmd *cobra.Command) {
	cmd.Annotations = map[string]string{command.RelaysExit: ""}
	cmd.Flags().StringVarP(&f.user, "user", "u", "", "run as this user, with an optional :group")
	cmd.Flags().StringVar(&f.cwd, "cwd", "", "the working `directory`")
}

func (f *commandFlags) addEnv(cmd *cobra.Command) {
	f.env = cliflag.Pairs{}
	cmd.Flags().VarP(f.env, "env", "e", "set a variable (repeatable)")
}

func (f *commandFlags) addControl(cmd *cobra.Command) {
	// Everything after the program's name is passed to it, with or without `--`.
	cmd.Flags().SetInterspersed(false)
	cmd.Flags().BoolVarP(&f.input, "interactive", "i", false, "pass on standard input")
	cmd.Flags().BoolVarP(&f.terminal, "tty", "t", false, "run on a terminal")
	cmd.Flags().DurationVar(&f.timeout, "timeout", 0, "kill the command and its children after this long, such as 30s")
}

func (f *commandFlags) spec(args []string) (*coppicev1.Command, error) {
	for _, arg := range args {
		if !utf8.ValidString(arg) {
			return nil, fmt.Errorf("the argument %q is not UTF-8: pass such bytes on standard input or in a file", arg)
		}
	}
	spec := &coppicev1.Command{Args: args, User: f.user, Cwd: f.cwd, Env: f.env, Stdin: f.input}
	if f.timeout < 0 {
		return nil, errors.New("--timeout cannot be negative: leave it out for no limit")
	} else if f.timeout > 0 {
		spec.Timeout = durationpb.New(f.timeout)
	}
	if f.terminal {
		spec.Terminal = terminalSize()
		spec.Stdin = f.input || term.IsTerminal(int(os.Stdin.Fd()))
	}
	return spec, nil
}

func execCommand() *cobra.Command {
	var flags commandFlags
	var out output.Format
	var detach, undo bool
	cmd := &cobra.Command{
		Use: "exec [flags] ID -- CMD...", Short: "Run a command in a session", Args: command.Args(2, command.Unlimited),
		Long: "Run a command in a session, waking it if need be. No shell is involved.\n\n" + exitsHelp,
	}
	// This comes before the client is made, since --reason goes into its context.
	cmd.PreRunE = func(_ *cobra.Command, args []string) error {
		if cmd.ArgsLenAtDash() == 0 {
			return command.UsageError(cmd, errors.New("the session's id is missing"))
		}
		// Parsing stopped at the id, but flags may follow it too.
		if err := cmd.Flags().Parse(args[1:]); err != nil {
			return command.UsageError(cmd, err)
		}
		if cmd.Flags().NArg() == 0 {
			return command.UsageError(cmd, errors.New("the command is missing"))
		}
		if out.JSON && !detach {
			return command.UsageError(cmd, errors.New("--json needs -d, since standard output is otherwise the command's"))
		}
		return nil
	}
	cmd.RunE = command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
		spec, err := flags.spec(cmd.Flags().Args())
		if err != nil {
			return err
		}
		if !detach {
			return newForeground(c, args[0]).run(ctx, spec, undo)
		}
		response, err := command.Call(ctx, "waiting for "+args[0], c.Processes.StartProcess, &coppicev1.StartProcessRequest{Session: args[0], Command: spec, Undo: undo})
		if err != nil {
			return err
		}
		return out.ShowID(response.GetProcess())
	})
	flags.addIdentity(cmd)
	flags.addEnv(cmd)
	flags.addControl(cmd)
	cmd.Flags().BoolVarP(&detach, "detach", "d", false, "run in the background and print the process's id")
	cmd.Flags().BoolVar(&undo, "undo", false, "snapshot the disk first, so that the command can be undone")
	return out.AddFlags(cmd)
}

func runCommand() *cobra.Command {
	var flags commandFlags
	cmd := &cobra.Command{
		Use: "run [flags] -- CMD...", Short: "Run a command in a new session, then delete the session", Args: command.Args(1, command.Unlimited),
		Long: "Create a session, run a command in it, and delete it, even when interrupted.\n\n" + exitsHelp,
	}
	request := session.AddCreateFlags(cmd)
	cmd.RunE = command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
		spec, err := flags.spec(args)
		if err != nil {
			return err
		}
		return runOnce(ctx, c, request, spec)
	})
	flags.addIdentity(cmd)
	flags.addControl(cmd)
	return cmd
}

func runOnce(ctx context.Context, c *client.Client, request *coppicev1.CreateSessionRequest, spec *coppicev1.Command) error {
	f := newForeground(c, "") // From here on, a signal does not end the program.

	// The server finishes a create even if its caller has gone, so wait for the response.
	interrupted, stop := command.Interruptible(ctx)
	defer stop()
	creating, abandon := context.WithCancel(ctx)
	defer abandon()
	context.AfterFunc(interrupted, func() { time.AfterFunc(createGrace, abandon) })
	response, err := command.Call(creating, "creating a session", c.Sessions.CreateSession, request)
	if err != nil && creating.Err() != nil {
		return errors.New("interrupted with the session half made: look for it with `coppice ls`")
	} else if err != nil {
		return err
	}
	f.session = response.GetSession().GetId()

	select {
	case sig := <-f.signals:
		err = command.Signaled(sig)
	default:
		err = f.run(ctx, spec, false)
	}

	deleting, cancel := context.WithTimeout(ctx, deleteTimeout)
	defer cancel()
	if deleteErr := session.Delete(deleting, c, f.session); deleteErr != nil && status.Code(deleteErr) != codes.NotFound {
		if _, quiet := errors.AsType[command.ExitCode](err); err != nil && !quiet {
			output.Warn("%v", err)
		}
		return fmt.Errorf("%w\nthe session is left behind: delete it with `coppice rm %s`", deleteErr, f.session)
	}
	return err
}
