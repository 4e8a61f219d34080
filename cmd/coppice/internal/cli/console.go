package cli

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
)

func consoleCommand() *cobra.Command {
	var out output
	return out.addFlags(&cobra.Command{
		Use: "console", Short: "Print a link that signs in to the web console once, with your key's rights", Args: arguments(0, 0),
		RunE: connected(func(ctx context.Context, c *client.Client, _ []string) error {
			link, err := c.ConsoleLink(ctx)
			if err != nil {
				return err
			}
			if out.json {
				return printJSON(map[string]string{"url": link}, jsonIndent)
			}
			return printLine(link)
		}),
	})
}
