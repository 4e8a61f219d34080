package cli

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
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// createGrace is how long an interrupted `run` waits to learn what to delete.
	createGrace = 30 * time.Second
	deleteLimit = time.Minute

	exitsHelp = "It exits as the command does: 124 after --timeout, and 125 if Coppice failed.\n" +
		"SIGINT, SIGTERM and SIGHUP are passed on to the command, and the third kills it."
)

// commandFlags say how to run a command.
type commandFlags struct {
	input, terminal bool
	timeout         time.Duration
	user, cwd       string
	env             pairsFlag
}

func (f *commandFlags) addIdentity(command *cobra.Command) {
	command.Annotations = map[string]string{relaysExit: ""}
	command.Flags().StringVarP(&f.user, "user", "u", "", "run as this user, with an optional :group")
	command.Flags().StringVar(&f.cwd, "cwd", "", "the working `directory`")
}

func (f *commandFlags) addEnv(command *cobra.Command) {
	f.env = pairsFlag{}
	command.Flags().VarP(f.env, "env", "e", "set a variable (repeatable)")
}

func (f *commandFlags) addControl(command *cobra.Command) {
	// What follows the program's name is the program's, with or without `--`.
	command.Flags().SetInterspersed(false)
	command.Flags().BoolVarP(&f.input, "interactive", "i", false, "pass on standard input")
	command.Flags().BoolVarP(&f.terminal, "tty", "t", false, "run on a terminal")
	command.Flags().DurationVar(&f.timeout, "timeout", 0, "kill the command and its children after this long, such as 30s")
}

func (f *commandFlags) command(args []string) (*coppicev1.Command, error) {
	for _, arg := range args {
		if !utf8.ValidString(arg) {
			return nil, fmt.Errorf("the argument %q is not UTF-8: pass such bytes on standard input or in a file", arg)
		}
	}
	command := &coppicev1.Command{Args: args, User: f.user, Cwd: f.cwd, Env: f.env, Stdin: f.input}
	if f.timeout < 0 {
		return nil, errors.New("--timeout cannot be negative: leave it out for no limit")
	} else if f.timeout > 0 {
		command.Timeout = durationpb.New(f.timeout)
	}
	if f.terminal {
		command.Terminal = terminalSize()
		command.Stdin = f.input || term.IsTerminal(int(os.Stdin.Fd()))
	}
	return command, nil
}

func execCommand() *cobra.Command {
	var flags commandFlags
	var out output
	var detach, undo bool
	command := &cobra.Command{
		Use: "exec [flags] ID -- CMD...", Short: "Run a command in a session", Args: arguments(2, unlimited),
		Long: "Run a command in a session, waking it if need be. No shell is involved.\n\n" + exitsHelp,
	}
	// This comes before the client is made, since --reason goes into its context.
	command.PreRunE = func(_ *cobra.Command, args []string) error {
		if command.ArgsLenAtDash() == 0 {
			return usageError(command, errors.New("the session's id is missing"))
		}
		// Parsing stopped at the id, but flags may follow it too.
		if err := command.Flags().Parse(args[1:]); err != nil {
			return usageError(command, err)
		}
		if command.Flags().NArg() == 0 {
			return usageError(command, errors.New("the command is missing"))
		}
		if out.json && !detach {
			return usageError(command, errors.New("--json needs -d, since standard output is otherwise the command's"))
		}
		return nil
	}
	command.RunE = connected(func(ctx context.Context, c *client.Client, args []string) error {
		spec, err := flags.command(command.Flags().Args())
		if err != nil {
			return err
		}
		if !detach {
			return newForeground(c, args[0]).run(ctx, spec, undo)
		}
		response, err := call(ctx, "waiting for "+args[0], c.Processes.StartProcess, &coppicev1.StartProcessRequest{Session: args[0], Command: spec, Undo: undo})
		if err != nil {
			return err
		}
		return out.showNew(response.GetProcess())
	})
	flags.addIdentity(command)
	flags.addEnv(command)
	flags.addControl(command)
	command.Flags().BoolVarP(&detach, "detach", "d", false, "run in the background and print the process's id")
	command.Flags().BoolVar(&undo, "undo", false, "snapshot the disk first, so that the command can be undone")
	return out.addFlags(command)
}

func runCommand() *cobra.Command {
	var flags commandFlags
	command := &cobra.Command{
		Use: "run [flags] -- CMD...", Short: "Run a command in a new session, then delete the session", Args: arguments(1, unlimited),
		Long: "Create a session, run a command in it, and delete it, even when interrupted.\n\n" + exitsHelp,
	}
	request := addCreateFlags(command)
	command.RunE = connected(func(ctx context.Context, c *client.Client, args []string) error {
		spec, err := flags.command(args)
		if err != nil {
			return err
		}
		return runOnce(ctx, c, request, spec)
	})
	flags.addIdentity(command)
	flags.addControl(command)
	return command
}

func runOnce(ctx context.Context, c *client.Client, request *coppicev1.CreateSessionRequest, spec *coppicev1.Command) error {
	f := newForeground(c, "") // from here on, no signal ends the program

	// The server finishes a create whose caller has gone, so wait for its answer.
	interrupted, stop := interruptible(ctx)
	defer stop()
	creating, abandon := context.WithCancel(ctx)
	defer abandon()
	context.AfterFunc(interrupted, func() { time.AfterFunc(createGrace, abandon) })
	response, err := call(creating, "creating a session", c.Sessions.CreateSession, request)
	if err != nil && creating.Err() != nil {
		return errors.New("interrupted with the session half made: look for it with `coppice ls`")
	} else if err != nil {
		return err
	}
	f.session = response.GetSession().GetId()

	select {
	case sig := <-f.signals:
		err = signaled(sig)
	default:
		err = f.run(ctx, spec, false)
	}

	deleting, cancel := context.WithTimeout(ctx, deleteLimit)
	defer cancel()
	if deleteErr := deleteSession(deleting, c, f.session); deleteErr != nil && status.Code(deleteErr) != codes.NotFound {
		if _, quiet := errors.AsType[exitCode](err); err != nil && !quiet {
			warn("%v", err)
		}
		return fmt.Errorf("%w\nthe session is left behind: delete it with `coppice rm %s`", deleteErr, f.session)
	}
	return err
}
