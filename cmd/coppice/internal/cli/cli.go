// Package cli holds the commands that use Coppice through its public API.
package cli

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"

	"github.com/spf13/cobra"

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

func rootCommand(version string, stackCommands []*cobra.Command) *cobra.Command {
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
	return root
}

// Main runs the command line, with the commands that manage a stack added to
// it, and returns the exit code.
func Main(version string, stackCommands []*cobra.Command) int {
	command, err := rootCommand(version, stackCommands).ExecuteC()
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
