// Package host holds the commands that run Coppice on this machine: up, down, doctor, backup,
// volume and service. All but `backup verify` need Linux.
package host

import (
	"context"
	"os/signal"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
)

// parentCommand differs from command.Parent only in its error for an unknown subcommand.
func parentCommand(name, short string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: name, Short: short, Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() }}
	cmd.AddCommand(commands...)
	return cmd
}

func untilSignal(ctx context.Context) (context.Context, context.CancelFunc) {
	return signal.NotifyContext(ctx, command.StopSignals()...)
}
