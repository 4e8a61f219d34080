package cli

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func projectCommand() *cobra.Command {
	return parentCommand("project", "Manage the projects that keys can be limited to", projectSetCommand(), projectLsCommand(),
		removeCommand("rm NAME...", "Delete projects that have no sessions, with their keys and secrets", func(ctx context.Context, c *client.Client, name string) error {
			_, err := c.Team.DeleteProject(ctx, &coppicev1.DeleteProjectRequest{Name: name})
			return err
		}))
}

func projectSetCommand() *cobra.Command {
	var out output
	var quota quotaFlags
	command := out.addFlags(&cobra.Command{
		Use: "add NAME", Aliases: []string{"update"}, Short: "Add a project, or change its quota", Args: arguments(1, 1),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			var old *coppicev1.Resources
			for project, err := range c.ListProjects(ctx, nil) {
				if err != nil {
					return err
				} else if project.GetName() == args[0] {
					old = project.GetQuota()
				}
			}
			set, err := c.Team.SetProject(ctx, &coppicev1.SetProjectRequest{Name: args[0], Quota: quota.over(old)})
			if err != nil {
				return err
			}
			return out.showChange(set.GetProject())
		}),
	})
	quota.add(command.Flags(), false)
	return command
}

func projectLsCommand() *cobra.Command {
	var out output
	return out.addListFlags(&cobra.Command{
		Use: "ls", Short: "List projects, with what they use of their quotas", Args: arguments(0, 0),
		RunE: connected(func(ctx context.Context, c *client.Client, _ []string) error {
			return showNamed(out, c.ListProjects(ctx, nil), usageHeader, func(p *coppicev1.Project) []string { return usageRow(p.GetName(), p.GetUsed(), p.GetQuota()) })
		}),
	})
}

func userCommand() *cobra.Command {
	return parentCommand("user", "Manage the people that keys belong to", userAddCommand(), userLsCommand(),
		removeCommand("rm NAME...", "Remove users, with their keys and secrets", func(ctx context.Context, c *client.Client, name string) error {
			_, err := c.Team.DeleteUser(ctx, &coppicev1.DeleteUserRequest{Name: name})
			return err
		}))
}

func userAddCommand() *cobra.Command {
	var out output
	return out.addFlags(&cobra.Command{
		Use: "add NAME", Short: "Add a user", Args: arguments(1, 1),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			set, err := c.Team.SetUser(ctx, &coppicev1.SetUserRequest{Name: args[0]})
			if err != nil {
				return err
			}
			return out.showChange(set.GetUser())
		}),
	})
}

func userLsCommand() *cobra.Command {
	var out output
	return out.addListFlags(&cobra.Command{
		Use: "ls", Short: "List users", Args: arguments(0, 0),
		RunE: connected(func(ctx context.Context, c *client.Client, _ []string) error {
			return showNamed(out, c.ListUsers(ctx, nil), []string{"NAME", "ADDED"}, func(u *coppicev1.User) []string { return []string{u.GetName(), formatTime(u.GetCreateTime())} })
		}),
	})
}
