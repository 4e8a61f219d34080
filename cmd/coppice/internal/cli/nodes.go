package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func nodeCommand() *cobra.Command {
	var out output
	command := &cobra.Command{
		Use: "node", Short: "See the hosts that run sandboxes", Args: arguments(0, 0),
		RunE: func(command *cobra.Command, _ []string) error { return command.Help() },
	}
	command.AddCommand(out.addListFlags(&cobra.Command{
		Use: "ls", Short: "List nodes", Args: arguments(0, 0),
		RunE: connected(func(ctx context.Context, c *client.Client, _ []string) error {
			return showAll(out, c.ListNodes(ctx, nil),
				[]string{"ID", "READY", "ISOLATION", "CPUS", "MEMORY", "FREE-DISK", "SANDBOXES", "WARM", "PROBLEM"},
				func(n *coppicev1.Node) []string {
					return []string{n.GetId(), fmt.Sprint(n.GetReady()), n.GetIsolation(), fmt.Sprint(n.GetCapacity().GetCpus()),
						formatSize(n.GetCapacity().GetMemoryBytes()), formatSize(n.GetFreeDiskBytes()),
						fmt.Sprint(n.GetSandboxes()), fmt.Sprint(n.GetWarmSandboxes()), n.GetProblem()}
				})
		}),
	}))
	return command
}
