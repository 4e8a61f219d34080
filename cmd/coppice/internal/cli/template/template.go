// Package template holds the commands that build and manage templates.
package template

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/client/builder"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// shownDigest is how much of a digest a table has room for.
const shownDigest = len("sha256:") + 12

// Command returns `template`.
func Command() *cobra.Command {
	return command.Parent("template", "Manage what sessions start from",
		buildCommand(), lsCommand(), inspectCommand(), tagCommand(), rmCommand())
}

// templateRecord is an output.Record whose id is the template's digest.
type templateRecord struct{ *coppicev1.Template }

func (t templateRecord) GetId() string { return t.GetDigest() } //nolint:revive // as the generated code names it

func lsCommand() *cobra.Command {
	var out output.Format
	var all bool
	cmd := out.AddListFlags(&cobra.Command{
		Use: "ls", Short: "List templates, newest first", Args: command.Args(0, 0),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, _ []string) error {
			shown := func(yield func(templateRecord, error) bool) {
				for t, err := range c.ListTemplates(ctx, nil) {
					if (err != nil || all || !strings.HasPrefix(t.GetNames()[0], builder.CachePrefix)) && !yield(templateRecord{t}, err) {
						return
					}
				}
			}
			return output.ShowAll(out, shown, []string{"NAMES", "DIGEST", "WARM", "CPUS", "MEMORY", "DISK", "CREATED"}, func(t templateRecord) []string {
				return []string{strings.Join(t.GetNames(), ","), t.GetDigest()[:shownDigest], fmt.Sprint(t.GetWarm()), fmt.Sprint(t.GetSize().GetCpus()),
					output.Size(t.GetSize().GetMemoryBytes()), output.Size(t.GetSize().GetDiskBytes()), output.Time(t.GetCreateTime())}
			})
		}),
	})
	cmd.Flags().BoolVarP(&all, "all", "a", false, "also list the cached steps of builds")
	return cmd
}

func inspectCommand() *cobra.Command {
	return new(output.Format).AddFlags(&cobra.Command{
		Use: "inspect TEMPLATE", Short: "Show a template, as JSON", Args: command.Args(1, 1),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			found, err := c.Templates.GetTemplate(ctx, &coppicev1.GetTemplateRequest{Template: args[0]})
			if err != nil {
				return err
			}
			return output.PrintJSON(output.JSONValue(found.GetTemplate().ProtoReflect()))
		}),
	})
}

func tagCommand() *cobra.Command {
	return &cobra.Command{
		Use: "tag TEMPLATE NAME[:TAG]", Short: "Point a name at a template", Args: command.Args(2, 2),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			_, err := c.Templates.TagTemplate(ctx, &coppicev1.TagTemplateRequest{Template: args[0], Name: args[1]})
			return err
		}),
	}
}

func rmCommand() *cobra.Command {
	return command.Remove("rm NAME[:TAG]...", "Remove a tag, or all of a name's; sessions are not affected", func(ctx context.Context, c *client.Client, name string) error {
		_, err := c.Templates.DeleteTemplate(ctx, &coppicev1.DeleteTemplateRequest{Template: name})
		return err
	})
}
