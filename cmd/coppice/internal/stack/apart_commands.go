package stack

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/internal/apikey"
)

func serviceCommand() *cobra.Command {
	var flags options
	var firstID int
	var apiAddress string
	prepare := stackCommand(&cobra.Command{
		Use: "prepare", Short: "Make the keys, certificates, directories and volume, and join a fleet",
		Long: "Do all that `up` does before it starts the services. It takes the flags of `up`, needs root,\n" +
			"and can be run again while the services run. Run it after each boot.",
	}, func(ctx context.Context, s *stack) error {
		s.firstID, s.apiAddress = firstID, apiAddress
		return s.prepareApart(ctx, flags)
	})
	flags.register(prepare)
	prepare.Flags().IntVar(&firstID, "first-id", 0, "the first of the 64 user and group `id`s that the services get (default a random one)")
	prepare.Flags().StringVar(&apiAddress, "api-address", "", "the `HOST:PORT` at which clients reach the API, for its certificate and client.env")

	run := &cobra.Command{Use: "run NAME", Short: "Become one service, as its own user", Args: cobra.ExactArgs(1)}
	check := &cobra.Command{Use: "check NAME", Short: "Fail, and say why, unless that service is serving", Args: cobra.ExactArgs(1)}
	leave := &cobra.Command{Use: "leave", Short: "Move the node's sessions away, or suspend them"}
	storeHistory := leave.Flags().Bool("store-history", false, "also store the snapshots that only this node has, for a host that may not return")
	return parentCommand("service", "Run the services one by one, as a container engine or Nomad does",
		prepare,
		stackCommand(run, func(ctx context.Context, s *stack) error { return s.become(ctx, run.Flags().Arg(0)) }),
		stackCommand(check, func(ctx context.Context, s *stack) error { return s.checkHealth(ctx, check.Flags().Arg(0)) }),
		stackCommand(leave, func(ctx context.Context, s *stack) error { return s.leaveApart(ctx, *storeHistory) }),
		stackCommand(&cobra.Command{Use: "release", Short: "Once the services have stopped, destroy the sandboxes and unmount the volume"},
			func(ctx context.Context, s *stack) error { return s.releaseApart(ctx) }),
		&cobra.Command{
			Use: "new-key", Short: "Print a random key, for control hosts to share", Args: cobra.NoArgs,
			RunE: func(cmd *cobra.Command, _ []string) error {
				_, err := fmt.Fprintln(cmd.OutOrStdout(), apikey.New())
				return err
			},
		})
}
