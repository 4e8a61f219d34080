package snapshot

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func forkCommand() *cobra.Command {
	var out output.Format
	var at string
	var fullOnly bool
	request := &coppicev1.ForkSessionRequest{}
	cmd := &cobra.Command{Use: "fork ID", Short: "Copy a session, memory and all, and print an id a line", Args: command.Args(1, 1)}
	cmd.RunE = command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
		if request.GetCount() == 0 {
			return command.UsageError(cmd, errors.New("-n must be at least 1"))
		}
		request.Session = args[0]
		// An empty --at, as from an unset variable, must not mean "now".
		if cmd.Flags().Changed("at") {
			snapshot, err := Find(ctx, c, args[0], at, fullOnly)
			if err != nil {
				return err
			}
			request.Point = &coppicev1.ForkSessionRequest_Snapshot{Snapshot: snapshot}
		}
		response, err := command.Call(ctx, "forking "+args[0], c.Sessions.ForkSession, request)
		if err != nil {
			return err
		}
		if !hasMemory(response.GetSnapshot()) {
			output.Warn("the snapshot holds no memory, so each copy was restarted from its disk, without the processes")
		}
		return output.ShowIDs(out, response.GetSessions())
	})
	cmd.Flags().Uint32VarP(&request.Count, "count", "n", 1, "how many copies, up to 100")
	cmd.Flags().StringVar(&at, "at", "", "fork from this `point` rather than from now: a snapshot, or a time such as '10m ago'")
	addMemoryFlags(cmd, &fullOnly, &request.DiskOnly)
	return out.AddFlags(cmd)
}
