package cli

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/client/builder"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// shownDigest is how much of a digest a table has room for.
const shownDigest = len("sha256:") + 12

func templateCommand() *cobra.Command {
	return parentCommand("template", "Manage what sessions start from",
		templateBuildCommand(), templateLsCommand(), templateInspectCommand(), templateTagCommand(), templateRmCommand())
}

// template is a record, whose id is its digest.
type template struct{ *coppicev1.Template }

func (t template) GetId() string { return t.GetDigest() } //nolint:revive // as the generated code names it

func templateLsCommand() *cobra.Command {
	var out output
	var all bool
	command := out.addListFlags(&cobra.Command{
		Use: "ls", Short: "List templates, newest first", Args: arguments(0, 0),
		RunE: connected(func(ctx context.Context, c *client.Client, _ []string) error {
			shown := func(yield func(template, error) bool) {
				for t, err := range c.ListTemplates(ctx, nil) {
					if (err != nil || all || !strings.HasPrefix(t.GetNames()[0], builder.CachePrefix)) && !yield(template{t}, err) {
						return
					}
				}
			}
			return showAll(out, shown, []string{"NAMES", "DIGEST", "WARM", "CPUS", "MEMORY", "DISK", "CREATED"}, func(t template) []string {
				return []string{strings.Join(t.GetNames(), ","), t.GetDigest()[:shownDigest], fmt.Sprint(t.GetWarm()), fmt.Sprint(t.GetSize().GetCpus()),
					formatSize(t.GetSize().GetMemoryBytes()), formatSize(t.GetSize().GetDiskBytes()), formatTime(t.GetCreateTime())}
			})
		}),
	})
	command.Flags().BoolVarP(&all, "all", "a", false, "also list the cached steps of builds")
	return command
}

func templateInspectCommand() *cobra.Command {
	return new(output).addFlags(&cobra.Command{
		Use: "inspect TEMPLATE", Short: "Show a template, as JSON", Args: arguments(1, 1),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			found, err := c.Templates.GetTemplate(ctx, &coppicev1.GetTemplateRequest{Template: args[0]})
			if err != nil {
				return err
			}
			return (&output{json: true}).showChange(found.GetTemplate())
		}),
	})
}

func templateTagCommand() *cobra.Command {
	return &cobra.Command{
		Use: "tag TEMPLATE NAME[:TAG]", Short: "Point a name at a template", Args: arguments(2, 2),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			_, err := c.Templates.TagTemplate(ctx, &coppicev1.TagTemplateRequest{Template: args[0], Name: args[1]})
			return err
		}),
	}
}

func templateRmCommand() *cobra.Command {
	return removeCommand("rm NAME[:TAG]...", "Remove a tag, or all of a name's; sessions are not affected", func(ctx context.Context, c *client.Client, name string) error {
		_, err := c.Templates.DeleteTemplate(ctx, &coppicev1.DeleteTemplateRequest{Template: name})
		return err
	})
}
