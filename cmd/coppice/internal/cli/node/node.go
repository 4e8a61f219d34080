// Package node holds the commands that manage the nodes of a fleet.
package node

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/cliflag"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Command returns `node`.
func Command() *cobra.Command {
	return command.Parent("node", "Manage the hosts that run sandboxes",
		lsCommand(), tokenCommand(), drainCommand(), undrainCommand(), rmCommand())
}

func lsCommand() *cobra.Command {
	var out output.Format
	return out.AddListFlags(&cobra.Command{
		Use: "ls", Short: "List nodes", Args: command.Args(0, 0),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, _ []string) error {
			return output.ShowAll(out, c.ListNodes(ctx, nil),
				[]string{"ID", "READY", "DRAINING", "ARCH", "ISOLATION", "RUNTIME", "CPUS", "MEMORY", "PROMISED", "FREE-DISK", "SANDBOXES", "WARM", "PROBLEM"},
				func(n *coppicev1.Node) []string {
					return []string{n.GetId(), fmt.Sprint(n.GetReady()), fmt.Sprint(n.GetDraining()), n.GetArchitecture(), n.GetIsolation(),
						fmt.Sprintf("%.12s", n.GetRuntimeDigest()), fmt.Sprint(n.GetCapacity().GetCpus()),
						output.Size(n.GetCapacity().GetMemoryBytes()), output.Size(n.GetPromised().GetMemoryBytes()), output.Size(n.GetFreeDiskBytes()),
						fmt.Sprint(n.GetSandboxes()), fmt.Sprint(n.GetWarmSandboxes()), n.GetProblem()}
				})
		}),
	})
}

func tokenCommand() *cobra.Command {
	var out output.Format
	var request coppicev1.CreateJoinTokenRequest
	var revoke bool
	cmd := out.AddFlags(&cobra.Command{
		Use: "token", Short: "Print a token with which nodes can join", Args: command.Args(0, 0),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, _ []string) error {
			if revoke {
				_, err := c.Nodes.RevokeJoinTokens(ctx, &coppicev1.RevokeJoinTokensRequest{})
				return err
			}
			made, err := c.Nodes.CreateJoinToken(ctx, &request)
			if err != nil {
				return err
			}
			return out.ShowLine(made, made.GetToken())
		}),
	})
	cliflag.AddTTL(cmd.Flags(), &request.Ttl, "up to 365d (default 1h)")
	cmd.Flags().BoolVar(&revoke, "revoke-all", false, "end every token instead; nodes that have joined stay")
	cmd.MarkFlagsMutuallyExclusive("ttl", "revoke-all")
	return cmd
}

func drainCommand() *cobra.Command {
	var out output.Format
	var suspend bool
	cmd := out.AddFlags(&cobra.Command{
		Use: "drain NODE", Short: "Move a node's sessions away, with their memory", Args: command.Args(1, 1),
		Long: "Keep new sandboxes off a node, move its sessions to others with their memory, and store\n" +
			"the snapshots that only it has. Attached commands carry on. Run again, it does what is left.",
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			done, err := command.Call(ctx, "draining "+args[0], c.Nodes.DrainNode, &coppicev1.DrainNodeRequest{Node: args[0], Suspend: suspend})
			if err != nil {
				return err
			}
			for _, id := range done.GetDiskOnlySessionIds() {
				output.Warn("the memory of session %s could not be saved, so it kept its files and lost its processes: `coppice events %[1]s` says why", id)
			}
			return out.ShowLine(done, fmt.Sprintf("moved %d sessions, suspended %d, and stored %d snapshots", done.GetMoved(), done.GetSuspended(), done.GetStoredSnapshots()))
		}),
	})
	cmd.Flags().BoolVar(&suspend, "suspend", false, "suspend the sessions that no other node can take")
	return cmd
}

func undrainCommand() *cobra.Command {
	return &cobra.Command{
		Use: "undrain NODE", Short: "Let a node take sandboxes again", Args: command.Args(1, 1),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			_, err := c.Nodes.UndrainNode(ctx, &coppicev1.UndrainNodeRequest{Node: args[0]})
			return err
		}),
	}
}

func rmCommand() *cobra.Command {
	var force bool
	cmd := command.Remove("rm NODE...", "Forget nodes that are drained or lost, and refuse their certificates", func(ctx context.Context, c *client.Client, node string) error {
		_, err := c.Nodes.DeleteNode(ctx, &coppicev1.DeleteNodeRequest{Node: node, Force: force})
		return err
	})
	cmd.Flags().BoolVar(&force, "force", false, "even one in use, whose sessions then come back from their last uploads")
	return cmd
}
