package cli

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
)

func consoleCommand() *cobra.Command {
	var out output.Format
	return out.AddFlags(&cobra.Command{
		Use: "console", Short: "Print a link that signs in to the web console once, with your key's rights", Args: command.Args(0, 0),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, _ []string) error {
			link, err := c.ConsoleLink(ctx)
			if err != nil {
				return err
			}
			if out.JSON {
				return output.PrintJSON(map[string]string{"url": link})
			}
			return output.PrintLine(link)
		}),
	})
}
