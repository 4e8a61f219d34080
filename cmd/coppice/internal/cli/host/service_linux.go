package host

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/cmd/coppice/internal/entrypoint"
	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/internal/apikey"
)

func serviceCommand() *cobra.Command {
	run := &cobra.Command{Use: "run NAME", Short: "Become one service, as its own user", Args: cobra.ExactArgs(1)}
	checkCmd := &cobra.Command{Use: "check NAME", Short: "Fail, and say why, unless that service is serving", Args: cobra.ExactArgs(1)}
	leave := &cobra.Command{Use: "leave", Short: "Move the node's sessions away, or suspend them"}
	storeHistory := leave.Flags().Bool("store-history", false, "also store the snapshots that only this node has, for a host that may not return")
	return parentCommand("service", "Run the services one by one, as a container engine or Nomad does",
		servicePrepareCommand(),
		stackCommand(run, func(ctx context.Context, s *stack.Stack) error { return entrypoint.Exec(ctx, s, run.Flags().Arg(0)) }),
		stackCommand(checkCmd, func(ctx context.Context, s *stack.Stack) error {
			return entrypoint.Check(ctx, s, checkCmd.Flags().Arg(0))
		}),
		stackCommand(leave, func(ctx context.Context, s *stack.Stack) error { return entrypoint.Leave(ctx, s, *storeHistory) }),
		stackCommand(&cobra.Command{Use: "release", Short: "Once the services have stopped, destroy the sandboxes and unmount the volume"},
			entrypoint.Release),
		&cobra.Command{
			Use: "new-key", Short: "Print a random key, for control hosts to share", Args: cobra.NoArgs,
			RunE: func(cmd *cobra.Command, _ []string) error {
				_, err := fmt.Fprintln(cmd.OutOrStdout(), apikey.New())
				return err
			},
		})
}

func servicePrepareCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "prepare", Short: "Make the keys, certificates, directories and volume, and join a fleet",
		Long: "Do all that `up` does before it starts the services. It takes the flags of `up`, needs root,\n" +
			"and can be run again while the services run. Run it after each boot.",
	}
	opts := addStackFlags(cmd)
	cmd.Flags().IntVar(&opts.FirstID, "first-id", 0, "the first of the 64 user and group `id`s that the services get (default a random one)")
	cmd.Flags().StringVar(&opts.APIAddress, "api-address", "", "the `HOST:PORT` at which clients reach the API, for its certificate and client.env")
	return stackCommand(cmd, func(ctx context.Context, s *stack.Stack) error { return entrypoint.Prepare(ctx, s, *opts) })
}
