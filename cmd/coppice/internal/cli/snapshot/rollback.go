package snapshot

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/session"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func addMemoryFlags(cmd *cobra.Command, fullOnly, diskOnly *bool) {
	cmd.Flags().BoolVar(fullOnly, "full", false, "with a time, pass over snapshots without memory, so that processes come back")
	cmd.Flags().BoolVar(diskOnly, "disk-only", false, session.DiskOnlyUsage)
	cmd.MarkFlagsMutuallyExclusive("full", "disk-only")
}

func rollbackCommand() *cobra.Command {
	var out output.Format
	var to string
	var fullOnly, diskOnly bool
	cmd := &cobra.Command{Use: "rollback ID (SNAPSHOT | --to WHEN)", Short: "Take a session back to a snapshot or a time", Args: command.Args(1, 2)}
	cmd.RunE = command.Connected(func(ctx context.Context, c *client.Client, args []string) (err error) {
		var snapshot string
		switch byTime := cmd.Flags().Changed("to"); {
		case byTime == (len(args) == 2):
			return command.UsageError(cmd, errors.New("name either a snapshot or, with --to, a time"))
		case byTime:
			if snapshot, err = findByTime(ctx, c, args[0], to, fullOnly); err != nil {
				return err
			}
		case fullOnly:
			return command.UsageError(cmd, errors.New("--full goes with --to"))
		default:
			snapshot = args[1]
		}
		response, err := command.Call(ctx, "rolling back "+args[0], c.Sessions.RollbackSession, &coppicev1.RollbackSessionRequest{
			Session: args[0], Point: &coppicev1.RollbackSessionRequest_Snapshot{Snapshot: snapshot}, DiskOnly: diskOnly,
		})
		if err != nil {
			return err
		}
		if response.GetProcessesRestarted() {
			session.WarnRestarted()
		}
		if undo := response.GetUndoSnapshotId(); undo != "" {
			output.Warn("to undo this: coppice rollback %s %s", args[0], undo)
		}
		return out.ShowChange(response)
	})
	cmd.Flags().StringVar(&to, "to", "", "go to the last snapshot up to this `time`, such as '10m ago' or 14:05")
	addMemoryFlags(cmd, &fullOnly, &diskOnly)
	return out.AddFlags(cmd)
}

func undoCommand() *cobra.Command {
	var out output.Format
	return out.AddFlags(&cobra.Command{
		Use: "undo ID", Short: "Take back the last command that changed the disk", Args: command.Args(1, 1),
		Long: "Take back the last command that changed the disk, and each further time one more. This ends the\n" +
			"session's processes. It covers `coppice shell`, `exec --undo`, and all of a session made with --undo.",
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			response, err := command.Call(ctx, "undoing a command in "+args[0], c.Sessions.UndoCommand, &coppicev1.UndoCommandRequest{Session: args[0]})
			if err != nil {
				return err
			}
			output.Warn("took back: %s", output.Escape(output.Truncate(response.GetSnapshot().GetBeforeCommand()), ""))
			session.WarnRestarted()
			if redo := response.GetRedoSnapshotId(); redo != "" {
				output.Warn("to redo: coppice rollback %s %s", args[0], redo)
			}
			return out.ShowChange(response)
		}),
	})
}
