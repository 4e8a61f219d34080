package team

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func projectCommand() *cobra.Command {
	return command.Parent("project", "Manage the projects that keys can be limited to", projectSetCommand(), projectLsCommand(),
		command.Remove("rm NAME...", "Delete projects that have no sessions, with their keys and secrets", func(ctx context.Context, c *client.Client, name string) error {
			_, err := c.Team.DeleteProject(ctx, &coppicev1.DeleteProjectRequest{Name: name})
			return err
		}))
}

func projectSetCommand() *cobra.Command {
	var out output.Format
	var quota quotaFlags
	cmd := out.AddFlags(&cobra.Command{
		Use: "add NAME", Aliases: []string{"update"}, Short: "Add a project, or change its quota", Args: command.Args(1, 1),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			var old *coppicev1.Resources
			for project, err := range c.ListProjects(ctx, nil) {
				if err != nil {
					return err
				} else if project.GetName() == args[0] {
					old = project.GetQuota()
				}
			}
			set, err := c.Team.SetProject(ctx, &coppicev1.SetProjectRequest{Name: args[0], Quota: quota.applyTo(old)})
			if err != nil {
				return err
			}
			return out.ShowChange(set.GetProject())
		}),
	})
	quota.add(cmd.Flags(), false)
	return cmd
}

func projectLsCommand() *cobra.Command {
	var out output.Format
	return out.AddListFlags(&cobra.Command{
		Use: "ls", Short: "List projects, with what they use of their quotas", Args: command.Args(0, 0),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, _ []string) error {
			return output.ShowNamed(out, c.ListProjects(ctx, nil), usageHeader, func(p *coppicev1.Project) []string { return usageRow(p.GetName(), p.GetUsed(), p.GetQuota()) })
		}),
	})
}
