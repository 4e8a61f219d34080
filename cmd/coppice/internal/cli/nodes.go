package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func nodeCommand() *cobra.Command {
	return parentCommand("node", "Manage the hosts that run sandboxes",
		nodeLsCommand(), nodeTokenCommand(), nodeDrainCommand(), nodeUndrainCommand(), nodeRmCommand())
}

func nodeLsCommand() *cobra.Command {
	var out output
	return out.addListFlags(&cobra.Command{
		Use: "ls", Short: "List nodes", Args: arguments(0, 0),
		RunE: connected(func(ctx context.Context, c *client.Client, _ []string) error {
			return showAll(out, c.ListNodes(ctx, nil),
				[]string{"ID", "READY", "DRAINING", "ISOLATION", "RUNTIME", "CPUS", "MEMORY", "PROMISED", "FREE-DISK", "SANDBOXES", "WARM", "PROBLEM"},
				func(n *coppicev1.Node) []string {
					return []string{n.GetId(), fmt.Sprint(n.GetReady()), fmt.Sprint(n.GetDraining()), n.GetIsolation(),
						fmt.Sprintf("%.12s", n.GetRuntimeDigest()), fmt.Sprint(n.GetCapacity().GetCpus()),
						formatSize(n.GetCapacity().GetMemoryBytes()), formatSize(n.GetPromised().GetMemoryBytes()), formatSize(n.GetFreeDiskBytes()),
						fmt.Sprint(n.GetSandboxes()), fmt.Sprint(n.GetWarmSandboxes()), n.GetProblem()}
				})
		}),
	})
}

func nodeTokenCommand() *cobra.Command {
	var out output
	var request coppicev1.CreateJoinTokenRequest
	var revoke bool
	command := out.addFlags(&cobra.Command{
		Use: "token", Short: "Print a token with which nodes can join", Args: arguments(0, 0),
		RunE: connected(func(ctx context.Context, c *client.Client, _ []string) error {
			if revoke {
				_, err := c.Nodes.RevokeJoinTokens(ctx, &coppicev1.RevokeJoinTokensRequest{})
				return err
			}
			made, err := c.Nodes.CreateJoinToken(ctx, &request)
			if err != nil {
				return err
			}
			return out.showLine(made, made.GetToken())
		}),
	})
	addTTLFlag(command.Flags(), &request.Ttl, "up to 365d (default 1h)")
	command.Flags().BoolVar(&revoke, "revoke-all", false, "end every token instead; nodes that have joined stay")
	command.MarkFlagsMutuallyExclusive("ttl", "revoke-all")
	return command
}

func nodeDrainCommand() *cobra.Command {
	var out output
	var suspend bool
	command := out.addFlags(&cobra.Command{
		Use: "drain NODE", Short: "Move a node's sessions away, with their memory", Args: arguments(1, 1),
		Long: "Keep new sandboxes off a node, move its sessions to others with their memory, and store\n" +
			"the snapshots that only it has. Attached commands carry on. Run again, it does what is left.",
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			done, err := call(ctx, "draining "+args[0], c.Nodes.DrainNode, &coppicev1.DrainNodeRequest{Node: args[0], Suspend: suspend})
			if err != nil {
				return err
			}
			for _, id := range done.GetDiskOnlySessionIds() {
				warn("the memory of session %s could not be saved, so it kept its files and lost its processes: `coppice events %[1]s` says why", id)
			}
			return out.showLine(done, fmt.Sprintf("moved %d sessions, suspended %d, and stored %d snapshots", done.GetMoved(), done.GetSuspended(), done.GetStoredSnapshots()))
		}),
	})
	command.Flags().BoolVar(&suspend, "suspend", false, "suspend the sessions that no other node can take")
	return command
}

func nodeUndrainCommand() *cobra.Command {
	return &cobra.Command{
		Use: "undrain NODE", Short: "Let a node take sandboxes again", Args: arguments(1, 1),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			_, err := c.Nodes.UndrainNode(ctx, &coppicev1.UndrainNodeRequest{Node: args[0]})
			return err
		}),
	}
}

func nodeRmCommand() *cobra.Command {
	var force bool
	command := removeCommand("rm NODE...", "Forget nodes that are drained or lost, and refuse their certificates", func(ctx context.Context, c *client.Client, node string) error {
		_, err := c.Nodes.DeleteNode(ctx, &coppicev1.DeleteNodeRequest{Node: node, Force: force})
		return err
	})
	command.Flags().BoolVar(&force, "force", false, "even one in use, whose sessions then come back from their last uploads")
	return command
}
