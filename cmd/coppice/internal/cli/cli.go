// Package cli holds the commands that use Coppice through its public API.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"regexp"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
)

const (
	exitFailed   = 1
	exitTimedOut = 124
	// exitCoppiceFailed takes the place of exitFailed where the exit code is
	// otherwise that of the user's command.
	exitCoppiceFailed = 125
	// exitSignaled plus a signal's number is how a shell reports that signal.
	exitSignaled = 128

	// relaysExit is the annotation of commands that exit as a process does.
	relaysExit = "relays-exit"
)

// exitCode ends the program with nothing more to say.
type exitCode int

func (c exitCode) Error() string { return fmt.Sprint("exit code ", int(c)) }

// Main runs the command line, with the commands that manage a stack added to
// it, and returns the exit code.
func Main(version string, stackCommands []*cobra.Command) int {
	cobra.EnableCommandSorting = false
	root := &cobra.Command{
		Use:   "coppice",
		Short: "Linux computers for agents, to pause, fork and rewind",
		Long: "Coppice gives an agent a Linux computer that can be paused, forked and rewound.\n\n" +
			"ID is a session's id or name. Commands talk to COPPICE_ADDR with COPPICE_API_KEY,\n" +
			"or else to the stack in COPPICE_DATA_DIR (" + client.DefaultDataDir + ").",
		Version:       version,
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetVersionTemplate("{{.Version}}\n")
	root.SetFlagErrorFunc(usageError)
	root.PersistentFlags().String("reason", "", "why you are doing this, as `text` for the audit log")
	group := func(title string, commands ...*cobra.Command) {
		root.AddGroup(&cobra.Group{ID: title, Title: title + ":"})
		for _, command := range commands {
			command.GroupID = title
		}
		root.AddCommand(commands...)
	}
	group("Sessions", createCommand(), lsCommand(), inspectCommand(), updateCommand(), eventsCommand(), rmCommand(),
		pauseCommand(), resumeCommand(), suspendCommand(), restoreCommand())
	group("Processes, files and ports", execCommand(), runCommand(), shellCommand(), psCommand(), attachCommand(), killCommand(), cpCommand(),
		portForwardCommand())
	group("History", snapshotCommand(), snapshotsCommand(), rollbackCommand(), undoCommand(), forkCommand(), diffCommand(), treeCommand())
	group("Templates and agents", templateCommand(), mcpCommand(version))
	group("Egress and secrets", policyCommand(), approvalsCommand(), secretCommand(), encryptionCommand(), presetCommand(), auditCommand())
	group("Teams", orgCommand(), projectCommand(), userCommand(), keyCommand(), whoamiCommand(), usageCommand(), consoleCommand())
	group("Stack", append(stackCommands, nodeCommand(), storageCommand(), vaultCommand(), versionCommand(version))...)

	command, err := root.ExecuteC()
	if err == nil {
		return 0
	}
	if code, ok := errors.AsType[exitCode](err); ok {
		return int(code)
	}
	warn("%v", err)
	if _, ok := command.Annotations[relaysExit]; ok {
		return exitCoppiceFailed
	}
	return exitFailed
}

// warn tells the user something on standard error. Any part may be a guest's.
func warn(format string, args ...any) {
	text := regexp.MustCompile(`(rpc error: code = \w+|connection error:) desc = `).ReplaceAllString(fmt.Sprintf(format, args...), "")
	fmt.Fprintln(os.Stderr, "coppice:", escape(strings.TrimSpace(text), "\n\t"))
}

func usageError(command *cobra.Command, err error) error {
	return fmt.Errorf("%w\nusage: %s\nsee `%s --help`", err, command.UseLine(), command.CommandPath())
}

// unlimited is the most of arguments that may be any number.
const unlimited = -1

func arguments(least, most int) cobra.PositionalArgs {
	return func(command *cobra.Command, args []string) error {
		switch {
		case len(args) < least:
			return usageError(command, errors.New("an argument is missing"))
		case most != unlimited && len(args) > most:
			return usageError(command, fmt.Errorf("unexpected argument %q", args[most]))
		}
		return nil
	}
}

type action func(ctx context.Context, c *client.Client, args []string) error

// connected runs do with a client.
func connected(do action) func(*cobra.Command, []string) error {
	return func(command *cobra.Command, args []string) error {
		c, err := client.FromEnvironment()
		if err != nil {
			return err
		}
		defer c.Close()
		reason, _ := command.Flags().GetString("reason")
		return do(announceHolds(client.WithReason(command.Context(), reason), c), c, args)
	}
}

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

// forEach does all that it can, and fails if any part did.
func forEach(names []string, do func(name string) error) (result error) {
	for _, name := range names {
		if err := do(name); isUnreachable(err) {
			return err
		} else if err != nil {
			warn("%v", err)
			result = exitCode(exitFailed)
		}
	}
	return result
}

func isUnreachable(err error) bool {
	return status.Code(err) == codes.Unavailable
}
