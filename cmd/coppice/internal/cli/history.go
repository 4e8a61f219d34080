package cli

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func addMemoryFlags(command *cobra.Command, fullOnly, diskOnly *bool) {
	command.Flags().BoolVar(fullOnly, "full", false, "with a time, pass over snapshots without memory, so that processes come back")
	command.Flags().BoolVar(diskOnly, "disk-only", false, diskOnlyUsage)
	command.MarkFlagsMutuallyExclusive("full", "disk-only")
}

func warnOfRestart() {
	warn("the session was restarted from a disk, so its processes are gone: start them again")
}

func rollbackCommand() *cobra.Command {
	var out output
	var to string
	var fullOnly, diskOnly bool
	command := &cobra.Command{Use: "rollback ID (SNAPSHOT | --to WHEN)", Short: "Take a session back to a snapshot or a time", Args: arguments(1, 2)}
	command.RunE = connected(func(ctx context.Context, c *client.Client, args []string) (err error) {
		var snapshot string
		switch byTime := command.Flags().Changed("to"); {
		case byTime == (len(args) == 2):
			return usageError(command, errors.New("name either a snapshot or, with --to, a time"))
		case byTime:
			if snapshot, err = snapshotAtTime(ctx, c, args[0], to, fullOnly); err != nil {
				return err
			}
		case fullOnly:
			return usageError(command, errors.New("--full goes with --to"))
		default:
			snapshot = args[1]
		}
		response, err := call(ctx, "rolling back "+args[0], c.Sessions.RollbackSession, &coppicev1.RollbackSessionRequest{
			Session: args[0], Point: &coppicev1.RollbackSessionRequest_Snapshot{Snapshot: snapshot}, DiskOnly: diskOnly,
		})
		if err != nil {
			return err
		}
		if response.GetProcessesRestarted() {
			warnOfRestart()
		}
		if undo := response.GetUndoSnapshotId(); undo != "" {
			warn("to undo this: coppice rollback %s %s", args[0], undo)
		}
		return out.showChange(response)
	})
	command.Flags().StringVar(&to, "to", "", "go to the last snapshot up to this `time`, such as '10m ago' or 14:05")
	addMemoryFlags(command, &fullOnly, &diskOnly)
	return out.addFlags(command)
}

func undoCommand() *cobra.Command {
	var out output
	return out.addFlags(&cobra.Command{
		Use: "undo ID", Short: "Take back the last command that changed the disk", Args: arguments(1, 1),
		Long: "Take back the last command that changed the disk, and each further time one more. This ends the\n" +
			"session's processes. It covers `coppice shell`, `exec --undo`, and all of a session made with --undo.",
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			response, err := call(ctx, "undoing a command in "+args[0], c.Sessions.UndoCommand, &coppicev1.UndoCommandRequest{Session: args[0]})
			if err != nil {
				return err
			}
			warn("took back: %s", escape(abridge(response.GetSnapshot().GetBeforeCommand()), ""))
			warnOfRestart()
			if redo := response.GetRedoSnapshotId(); redo != "" {
				warn("to redo: coppice rollback %s %s", args[0], redo)
			}
			return out.showChange(response)
		}),
	})
}

func forkCommand() *cobra.Command {
	var out output
	var at string
	var fullOnly bool
	request := &coppicev1.ForkSessionRequest{}
	command := &cobra.Command{Use: "fork ID", Short: "Copy a session, memory and all, and print an id a line", Args: arguments(1, 1)}
	command.RunE = connected(func(ctx context.Context, c *client.Client, args []string) error {
		if request.GetCount() == 0 {
			return usageError(command, errors.New("-n must be at least 1"))
		}
		request.Session = args[0]
		// An empty --at, as from an unset variable, must not come to mean now.
		if command.Flags().Changed("at") {
			snapshot, err := snapshotAt(ctx, c, args[0], at, fullOnly)
			if err != nil {
				return err
			}
			request.Point = &coppicev1.ForkSessionRequest_Snapshot{Snapshot: snapshot}
		}
		response, err := call(ctx, "forking "+args[0], c.Sessions.ForkSession, request)
		if err != nil {
			return err
		}
		if !hasMemory(response.GetSnapshot()) {
			warn("the snapshot holds no memory, so each copy was restarted from its disk, without the processes")
		}
		return showIDs(out, response.GetSessions())
	})
	command.Flags().Uint32VarP(&request.Count, "count", "n", 1, "how many copies, up to 100")
	command.Flags().StringVar(&at, "at", "", "fork from this `point` rather than from now: a snapshot, or a time such as '10m ago'")
	addMemoryFlags(command, &fullOnly, &request.DiskOnly)
	return out.addFlags(command)
}
