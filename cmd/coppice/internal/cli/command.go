package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
)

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
		ctx := announceWaits(announceLosses(client.WithReason(command.Context(), reason)))
		return do(announceHolds(ctx, c), c, args)
	}
}

func parentCommand(name, short string, commands ...*cobra.Command) *cobra.Command {
	command := &cobra.Command{
		Use: name, Short: short, Args: arguments(0, 0),
		RunE: func(command *cobra.Command, _ []string) error { return command.Help() },
	}
	command.AddCommand(commands...)
	return command
}

// removeCommand does all that it can for its arguments, and prints nothing.
func removeCommand(use, short string, remove func(context.Context, *client.Client, string) error) *cobra.Command {
	return &cobra.Command{
		Use: use, Short: short, Args: arguments(1, unlimited),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			return forEach(args, func(name string) error { return remove(ctx, c, name) })
		}),
	}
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
