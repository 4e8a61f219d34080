package session

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// DiskOnlyUsage is the help of --disk-only for commands that start a sandbox from a snapshot.
const DiskOnlyUsage = "boot from the disk and leave memory aside, so that processes do not come back"

type sessionResponse interface{ GetSession() *coppicev1.Session }

// stateCommand returns a command that moves one session to another state.
func stateCommand(use, short string, step func(ctx context.Context, c *client.Client, session string) (sessionResponse, error)) *cobra.Command {
	var out output.Format
	return out.AddFlags(&cobra.Command{
		Use: use, Short: short, Args: command.Args(1, 1),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			response, err := step(ctx, c, args[0])
			if err != nil {
				return err
			}
			return out.ShowChange(response.GetSession())
		}),
	})
}

func pauseCommand() *cobra.Command {
	return stateCommand("pause ID", "Freeze a session, keeping its memory on the node",
		func(ctx context.Context, c *client.Client, session string) (sessionResponse, error) {
			return command.Call(ctx, "pausing "+session, c.Sessions.PauseSession, &coppicev1.PauseSessionRequest{Session: session})
		})
}

func resumeCommand() *cobra.Command {
	return stateCommand("resume ID", "Thaw a paused session",
		func(ctx context.Context, c *client.Client, session string) (sessionResponse, error) {
			return command.Call(ctx, "resuming "+session, c.Sessions.ResumeSession, &coppicev1.ResumeSessionRequest{Session: session})
		})
}

func suspendCommand() *cobra.Command {
	var diskOnly bool
	cmd := stateCommand("suspend ID", "Move a session to storage, memory and all",
		func(ctx context.Context, c *client.Client, session string) (sessionResponse, error) {
			return command.Call(ctx, "suspending "+session, c.Sessions.SuspendSession, &coppicev1.SuspendSessionRequest{Session: session, DiskOnly: diskOnly})
		})
	cmd.Flags().BoolVar(&diskOnly, "disk-only", false, "keep the files and end the processes, so that the session boots when it is next used")
	return cmd
}

func restoreCommand() *cobra.Command {
	var diskOnly bool
	cmd := stateCommand("restore ID", "Run a suspended or failed session again",
		func(ctx context.Context, c *client.Client, session string) (sessionResponse, error) {
			return command.Call(ctx, "restoring "+session, c.Sessions.RestoreSession, &coppicev1.RestoreSessionRequest{Session: session, DiskOnly: diskOnly})
		})
	cmd.Flags().BoolVar(&diskOnly, "disk-only", false, DiskOnlyUsage)
	return cmd
}

// WarnRestarted tells the user that a session's processes are gone.
func WarnRestarted() {
	output.Warn("the session was restarted from a disk, so its processes are gone: start them again")
}
