package cli

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const diskOnlyUsage = "boot from the disk and leave memory aside, so that processes do not come back"

type sessionResponse interface{ GetSession() *coppicev1.Session }

// stepCommand is a command that moves one session to another state.
func stepCommand(use, short string, step func(ctx context.Context, c *client.Client, session string) (sessionResponse, error)) *cobra.Command {
	var out output
	return out.addFlags(&cobra.Command{
		Use: use, Short: short, Args: arguments(1, 1),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			response, err := step(ctx, c, args[0])
			if err != nil {
				return err
			}
			return out.showChange(response.GetSession())
		}),
	})
}

func pauseCommand() *cobra.Command {
	return stepCommand("pause ID", "Freeze a session, keeping its memory on the node",
		func(ctx context.Context, c *client.Client, session string) (sessionResponse, error) {
			return call(ctx, "pausing "+session, c.Sessions.PauseSession, &coppicev1.PauseSessionRequest{Session: session})
		})
}

func resumeCommand() *cobra.Command {
	return stepCommand("resume ID", "Thaw a paused session",
		func(ctx context.Context, c *client.Client, session string) (sessionResponse, error) {
			return call(ctx, "resuming "+session, c.Sessions.ResumeSession, &coppicev1.ResumeSessionRequest{Session: session})
		})
}

func suspendCommand() *cobra.Command {
	var diskOnly bool
	command := stepCommand("suspend ID", "Move a session to storage, memory and all",
		func(ctx context.Context, c *client.Client, session string) (sessionResponse, error) {
			return call(ctx, "suspending "+session, c.Sessions.SuspendSession, &coppicev1.SuspendSessionRequest{Session: session, DiskOnly: diskOnly})
		})
	command.Flags().BoolVar(&diskOnly, "disk-only", false, "keep the files and end the processes, so that the session boots when it is next used")
	return command
}

func restoreCommand() *cobra.Command {
	var diskOnly bool
	command := stepCommand("restore ID", "Run a suspended or failed session again",
		func(ctx context.Context, c *client.Client, session string) (sessionResponse, error) {
			return call(ctx, "restoring "+session, c.Sessions.RestoreSession, &coppicev1.RestoreSessionRequest{Session: session, DiskOnly: diskOnly})
		})
	command.Flags().BoolVar(&diskOnly, "disk-only", false, diskOnlyUsage)
	return command
}
