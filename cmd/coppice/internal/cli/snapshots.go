package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	allTicksUsage = "show every scheduled snapshot, rather than fold runs of them"
	// leastFolded is the fewest ticks that are worth a line in their place.
	leastFolded = 2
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
	var all bool
	command := &cobra.Command{
		Use: "snapshots ID", Short: "List a session's snapshots, newest first, or delete some", Args: arguments(1, 1),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			waiting := startProgress("listing")
			snapshots, err := listSnapshots(ctx, c, args[0])
			waiting.stop()
			if err != nil {
				return err
			}
			if out.json || out.ids {
				return showIDs(out, snapshots)
			}
			return printTable(snapshotRows(snapshots, all))
		}),
	}
	command.Flags().BoolVarP(&all, "all", "a", false, allTicksUsage)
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

func listSnapshots(ctx context.Context, c *client.Client, session string) ([]*coppicev1.Snapshot, error) {
	return client.Collect(c.ListSnapshots(ctx, &coppicev1.ListSnapshotsRequest{Session: session, PageSize: 1000}))
}

// isTick reports whether a snapshot is a scheduled one and nothing more.
func isTick(s *coppicev1.Snapshot) bool {
	return s.GetCause() == coppicev1.SnapshotCause_SNAPSHOT_CAUSE_SCHEDULE && s.GetName() == "" && s.GetBeforeCommand() == ""
}

// snapshotRows shows a run of ticks by its two ends, unless all are wanted.
func snapshotRows(snapshots []*coppicev1.Snapshot, all bool) [][]string {
	rows := [][]string{{"ID", "NAME", "KIND", "DURABILITY", "CAUSE", "CREATED", "BEFORE COMMAND"}}
	for i := 0; i < len(snapshots); i++ {
		s := snapshots[i]
		rows = append(rows, []string{s.GetId(), s.GetName(), word(s.GetKind()), word(s.GetDurability()), word(s.GetCause()),
			formatTime(s.GetCreateTime()), abridge(s.GetBeforeCommand())})
		run := 0
		for !all && i+run < len(snapshots) && isTick(snapshots[i+run]) {
			run++
		}
		if between := run - 2; between >= leastFolded {
			rows = append(rows, []string{"...", "", "", "", word(s.GetCause()), "", fmt.Sprintf("(%d more: --all lists them)", between)})
			i += between
		}
	}
	return rows
}
