package cli

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func snapshotCommand() *cobra.Command {
	var out output
	var full bool
	request := &coppicev1.CreateSnapshotRequest{Kind: coppicev1.SnapshotKind_SNAPSHOT_KIND_DISK}
	command := &cobra.Command{
		Use: "snapshot ID", Short: "Take a snapshot and print its id", Args: arguments(1, 1),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			request.Session = args[0]
			if full {
				request.Kind = coppicev1.SnapshotKind_SNAPSHOT_KIND_FULL
			}
			response, err := call(ctx, "taking a snapshot of "+args[0], c.Snapshots.CreateSnapshot, request)
			if err != nil {
				return err
			}
			return out.showNew(response.GetSnapshot())
		}),
	}
	command.Flags().BoolVar(&full, "full", false, "take memory and processes as well as the disk")
	command.Flags().StringVar(&request.Name, "name", "", "a name to use in place of the snapshot's id")
	command.Flags().BoolVar(&request.WaitStored, "wait-stored", false, "wait until it would survive the loss of the node")
	return out.addFlags(command)
}

func snapshotsCommand() *cobra.Command {
	var out output
	command := &cobra.Command{
		Use: "snapshots ID", Short: "List a session's snapshots, newest first, or delete some", Args: arguments(1, 1),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			return showAll(out, c.ListSnapshots(ctx, &coppicev1.ListSnapshotsRequest{Session: args[0]}),
				[]string{"ID", "NAME", "KIND", "DURABILITY", "CAUSE", "CREATED"},
				func(s *coppicev1.Snapshot) []string {
					return []string{s.GetId(), s.GetName(), word(s.GetKind()), word(s.GetDurability()), word(s.GetCause()), formatTime(s.GetCreateTime())}
				})
		}),
	}
	command.AddCommand(&cobra.Command{
		Use: "rm ID SNAPSHOT...", Short: "Delete snapshots", Args: arguments(2, unlimited),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			return forEach(args[1:], func(snapshot string) error {
				_, err := call(ctx, "deleting "+snapshot, c.Snapshots.DeleteSnapshot, &coppicev1.DeleteSnapshotRequest{Session: args[0], Snapshot: snapshot})
				return err
			})
		}),
	})
	return out.addListFlags(command)
}

func rollbackCommand() *cobra.Command {
	var out output
	var diskOnly bool
	command := &cobra.Command{
		Use: "rollback ID SNAPSHOT", Short: "Take a session back to a snapshot", Args: arguments(2, 2),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			response, err := call(ctx, "rolling back "+args[0], c.Sessions.RollbackSession, &coppicev1.RollbackSessionRequest{
				Session: args[0], Point: &coppicev1.RollbackSessionRequest_Snapshot{Snapshot: args[1]}, DiskOnly: diskOnly,
			})
			if err != nil {
				return err
			}
			if response.GetProcessesRestarted() {
				warn("the session was booted from the snapshot's disk, so its processes are gone: start them again")
			}
			if undo := response.GetUndoSnapshotId(); undo != "" {
				warn("to undo this: coppice rollback %s %s", args[0], undo)
			}
			return out.showChange(response)
		}),
	}
	command.Flags().BoolVar(&diskOnly, "disk-only", false, diskOnlyUsage)
	return out.addFlags(command)
}

func forkCommand() *cobra.Command {
	var out output
	var at string
	request := &coppicev1.ForkSessionRequest{}
	command := &cobra.Command{Use: "fork ID", Short: "Copy a session, memory and all, and print an id a line", Args: arguments(1, 1)}
	command.RunE = connected(func(ctx context.Context, c *client.Client, args []string) error {
		if request.GetCount() == 0 {
			return usageError(command, errors.New("-n must be at least 1"))
		}
		request.Session = args[0]
		// An empty --at, as from an unset variable, must not come to mean now.
		if command.Flags().Changed("at") {
			if at == "" {
				return usageError(command, errors.New("--at needs a snapshot's id or name"))
			}
			request.Point = &coppicev1.ForkSessionRequest_Snapshot{Snapshot: at}
		}
		response, err := call(ctx, "forking "+args[0], c.Sessions.ForkSession, request)
		if err != nil {
			return err
		}
		return showIDs(out, response.GetSessions())
	})
	command.Flags().Uint32VarP(&request.Count, "count", "n", 1, "how many copies, up to 100")
	command.Flags().StringVar(&at, "at", "", "fork from this `snapshot` rather than from now")
	command.Flags().BoolVar(&request.DiskOnly, "disk-only", false, diskOnlyUsage)
	return out.addFlags(command)
}
