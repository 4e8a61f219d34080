// Package cli assembles the `coppice` command. Each folder below it holds the commands of one
// noun, and internal/ holds what they share. Every folder but host works only through the public
// API, and builds for Linux, macOS and Windows.
package cli

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/approval"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/audit"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/encryption"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/file"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/host"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/terminal"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/key"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/node"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/policy"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/port"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/process"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/secret"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/session"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/snapshot"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/storage"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/team"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/template"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/usage"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/vault"
)

func rootCommand(version string) *cobra.Command {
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
	root.SetFlagErrorFunc(command.UsageError)
	root.PersistentFlags().String("reason", "", "why you are doing this, as `text` for the audit log")
	group := func(title string, commands ...*cobra.Command) {
		root.AddGroup(&cobra.Group{ID: title, Title: title + ":"})
		for _, cmd := range commands {
			cmd.GroupID = title
		}
		root.AddCommand(commands...)
	}
	group("Sessions", session.Commands()...)
	group("Processes, files and ports", append(process.Commands(), file.Command(), port.Command())...)
	group("History", snapshot.Commands()...)
	group("Templates and agents", template.Command(), mcpCommand(version))
	group("Egress and secrets", policy.Command(), approval.Command(), secret.Command(), encryption.Command(), secret.PresetCommand(), audit.Command())
	group("Teams", append(team.Commands(), key.Command(), key.WhoamiCommand(), usage.Command(), consoleCommand())...)
	group("Stack", append(host.Commands(), node.Command(), storage.Command(), vault.Command(), versionCommand(version))...)
	return root
}

// Main runs the command line, and returns the exit code.
func Main(version string) int {
	defer terminal.EnableEscapes()()
	cmd, err := rootCommand(version).ExecuteC()
	if err == nil {
		return 0
	}
	if code, ok := errors.AsType[command.ExitCode](err); ok {
		return int(code)
	}
	output.Warn("%v", err)
	if _, ok := cmd.Annotations[command.RelaysExit]; ok {
		return int(command.ExitCoppiceFailed)
	}
	return int(command.ExitFailed)
}
