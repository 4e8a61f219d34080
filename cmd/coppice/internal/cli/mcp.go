package cli

import (
	"context"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/client/agenttools"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
)

func mcpCommand(version string) *cobra.Command {
	return &cobra.Command{
		Use: "mcp", Short: "Offer sessions to an agent, as an MCP server on standard input and output", Args: command.Args(0, 0),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, _ []string) error {
			return agenttools.NewServer(c, version, nil).Run(ctx, &mcp.StdioTransport{})
		}),
	}
}
