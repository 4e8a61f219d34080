package team

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func userCommand() *cobra.Command {
	return command.Parent("user", "Manage the people that keys belong to", userAddCommand(), userLsCommand(),
		command.Remove("rm NAME...", "Remove users, with their keys and secrets", func(ctx context.Context, c *client.Client, name string) error {
			_, err := c.Team.DeleteUser(ctx, &coppicev1.DeleteUserRequest{Name: name})
			return err
		}))
}

func userAddCommand() *cobra.Command {
	var out output.Format
	return out.AddFlags(&cobra.Command{
		Use: "add NAME", Short: "Add a user", Args: command.Args(1, 1),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			set, err := c.Team.SetUser(ctx, &coppicev1.SetUserRequest{Name: args[0]})
			if err != nil {
				return err
			}
			return out.ShowChange(set.GetUser())
		}),
	})
}

func userLsCommand() *cobra.Command {
	var out output.Format
	return out.AddListFlags(&cobra.Command{
		Use: "ls", Short: "List users", Args: command.Args(0, 0),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, _ []string) error {
			return output.ShowNamed(out, c.ListUsers(ctx, nil), []string{"NAME", "ADDED"}, func(u *coppicev1.User) []string { return []string{u.GetName(), output.Time(u.GetCreateTime())} })
		}),
	})
}
