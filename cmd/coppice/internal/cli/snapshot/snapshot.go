// Package snapshot holds the commands for a session's history: taking and listing snapshots,
// going back to one, forking from one, and comparing two.
package snapshot

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Commands returns the commands for snapshots.
func Commands() []*cobra.Command {
	return []*cobra.Command{snapshotCommand(), snapshotsCommand(), rollbackCommand(), undoCommand(), forkCommand(), diffCommand(), treeCommand()}
}

const (
	allTicksUsage = "show every scheduled snapshot, rather than fold runs of them"
	// minFolded is the shortest run of scheduled snapshots that is folded into one line.
	minFolded = 2
)

func snapshotCommand() *cobra.Command {
	var out output.Format
	var full bool
	request := &coppicev1.CreateSnapshotRequest{Kind: coppicev1.SnapshotKind_SNAPSHOT_KIND_DISK}
	cmd := &cobra.Command{
		Use: "snapshot ID", Short: "Take a snapshot and print its id", Args: command.Args(1, 1),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			request.Session = args[0]
			if full {
				request.Kind = coppicev1.SnapshotKind_SNAPSHOT_KIND_FULL
			}
			response, err := command.Call(ctx, "taking a snapshot of "+args[0], c.Snapshots.CreateSnapshot, request)
			if err != nil {
				return err
			}
			return out.ShowID(response.GetSnapshot())
		}),
	}
	cmd.Flags().BoolVar(&full, "full", false, "take memory and processes as well as the disk")
	cmd.Flags().StringVar(&request.Name, "name", "", "a name to use in place of the snapshot's id")
	cmd.Flags().BoolVar(&request.WaitStored, "wait-stored", false, "wait until it would survive the loss of the node")
	return out.AddFlags(cmd)
}

func snapshotsCommand() *cobra.Command {
	var out output.Format
	var all bool
	cmd := &cobra.Command{
		Use: "snapshots ID", Short: "List a session's snapshots, newest first, or delete some", Args: command.Args(1, 1),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			waiting := output.StartProgress("listing")
			snapshots, err := listSnapshots(ctx, c, args[0])
			waiting.Stop()
			if err != nil {
				return err
			}
			if out.JSON || out.IDs {
				return output.ShowIDs(out, snapshots)
			}
			return output.PrintTable(snapshotRows(snapshots, all))
		}),
	}
	cmd.Flags().BoolVarP(&all, "all", "a", false, allTicksUsage)
	cmd.AddCommand(&cobra.Command{
		Use: "rm ID SNAPSHOT...", Short: "Delete snapshots", Args: command.Args(2, command.Unlimited),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			return command.ForEach(args[1:], func(snapshot string) error {
				_, err := command.Call(ctx, "deleting "+snapshot, c.Snapshots.DeleteSnapshot, &coppicev1.DeleteSnapshotRequest{Session: args[0], Snapshot: snapshot})
				return err
			})
		}),
	})
	return out.AddListFlags(cmd)
}

func listSnapshots(ctx context.Context, c *client.Client, session string) ([]*coppicev1.Snapshot, error) {
	return client.Collect(c.ListSnapshots(ctx, &coppicev1.ListSnapshotsRequest{Session: session, PageSize: 1000}))
}

// isTick reports whether a snapshot is only a scheduled one, with no name and no command.
func isTick(s *coppicev1.Snapshot) bool {
	return s.GetCause() == coppicev1.SnapshotCause_SNAPSHOT_CAUSE_SCHEDULE && s.GetName() == "" && s.GetBeforeCommand() == ""
}

// snapshotRows shows only the first and last of a run of ticks, unless all is set.
func snapshotRows(snapshots []*coppicev1.Snapshot, all bool) [][]string {
	rows := [][]string{{"ID", "NAME", "KIND", "DURABILITY", "CAUSE", "CREATED", "BEFORE COMMAND"}}
	for i := 0; i < len(snapshots); i++ {
		s := snapshots[i]
		rows = append(rows, []string{s.GetId(), s.GetName(), output.Word(s.GetKind()), output.Word(s.GetDurability()), output.Word(s.GetCause()),
			output.Time(s.GetCreateTime()), output.Truncate(s.GetBeforeCommand())})
		run := 0
		for !all && i+run < len(snapshots) && isTick(snapshots[i+run]) {
			run++
		}
		if between := run - 2; between >= minFolded {
			rows = append(rows, []string{"...", "", "", "", output.Word(s.GetCause()), "", fmt.Sprintf("(%d more: --all lists them)", between)})
			i += between
		}
	}
	return rows
}
