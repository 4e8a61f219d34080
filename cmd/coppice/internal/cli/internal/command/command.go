// Package command holds what all commands have in common: argument checks, the connection to the
// API, signals and exit codes.
package command

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
)

// UsageError adds the command's usage line to an error.
func UsageError(cmd *cobra.Command, err error) error {
	return fmt.Errorf("%w\nusage: %s\nsee `%s --help`", err, cmd.UseLine(), cmd.CommandPath())
}

// Unlimited is the maxCount of a command that takes any number of arguments.
const Unlimited = -1

// Args accepts from minCount to maxCount arguments.
func Args(minCount, maxCount int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		switch {
		case len(args) < minCount:
			return UsageError(cmd, errors.New("an argument is missing"))
		case maxCount != Unlimited && len(args) > maxCount:
			return UsageError(cmd, fmt.Errorf("unexpected argument %q", args[maxCount]))
		}
		return nil
	}
}

type action func(ctx context.Context, c *client.Client, args []string) error

// Connected returns a RunE that calls do with a client. The context carries --reason, and tells
// the user about waits, approvals and lost work.
func Connected(do action) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		c, err := client.FromEnvironment()
		if err != nil {
			return err
		}
		defer c.Close()
		reason, _ := cmd.Flags().GetString("reason")
		ctx := announceWaits(announceLosses(client.WithReason(cmd.Context(), reason)))
		return do(announceHolds(ctx, c), c, args)
	}
}

// Parent returns a command that only groups subcommands.
func Parent(name, short string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{
		Use: name, Short: short, Args: Args(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(commands...)
	return cmd
}

// Remove returns a command that calls remove for each argument, and prints nothing on success.
func Remove(use, short string, remove func(context.Context, *client.Client, string) error) *cobra.Command {
	return &cobra.Command{
		Use: use, Short: short, Args: Args(1, Unlimited),
		RunE: Connected(func(ctx context.Context, c *client.Client, args []string) error {
			return ForEach(args, func(name string) error { return remove(ctx, c, name) })
		}),
	}
}

// ForEach calls do for every name, even after one has failed, and fails if any did. It stops
// early only if Coppice is unreachable.
func ForEach(names []string, do func(name string) error) (result error) {
	for _, name := range names {
		if err := do(name); IsUnreachable(err) {
			return err
		} else if err != nil {
			output.Warn("%v", err)
			result = ExitFailed
		}
	}
	return result
}

// IsUnreachable reports whether a call failed because Coppice could not be reached.
func IsUnreachable(err error) bool {
	return status.Code(err) == codes.Unavailable
}

// Call makes one API call, and shows progress if it is slow.
func Call[Request, Response any](ctx context.Context, activity string,
	method func(context.Context, Request, ...grpc.CallOption) (Response, error), request Request,
) (Response, error) {
	defer output.StartProgress(activity).Stop()
	return method(ctx, request)
}
