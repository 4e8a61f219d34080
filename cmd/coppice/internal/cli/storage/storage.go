// Package storage holds the commands that migrate the object storage, and recover sessions from
// it.
package storage

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Command returns `storage`.
func Command() *cobra.Command {
	return command.Parent("storage", "Change the storage that holds sessions, or recover them from it", migrateCommand(), recoverCommand())
}

func migrateCommand() *cobra.Command {
	var out output.Format
	return out.AddFlags(&cobra.Command{
		Use: "migrate", Short: "Copy everything from the previous storage to the present one", Args: command.Args(0, 0),
		Long: "Copy everything from the configuration's snapshotter.previous_storage to its snapshotter.storage,\n" +
			"and read each copy back, while sessions run. Run again, it does what is left.",
		RunE: command.Connected(func(ctx context.Context, c *client.Client, _ []string) error {
			result, err := command.Call(ctx, "migrating the storage", c.Storage.MigrateStorage, &coppicev1.MigrateStorageRequest{})
			if err != nil {
				return err
			}
			if result.GetPreviousStorage() == "" {
				output.Warn("there was nothing to move: to change storage, name the new one in snapshotter.storage and the old one in snapshotter.previous_storage, and restart")
			} else {
				output.Warn("the previous storage, %s, is no longer needed: remove snapshotter.previous_storage and restart", result.GetPreviousStorage())
			}
			return out.ShowLine(result, fmt.Sprintf("%s has all %d objects; %d, of %s, were moved now",
				result.GetStorage(), result.GetObjects().GetTotal(), result.GetObjects().GetMoved(), output.Size(result.GetMovedBytes())))
		}),
	})
}

func recoverCommand() *cobra.Command {
	var out output.Format
	return out.AddFlags(&cobra.Command{
		Use: "recover", Short: "Bring back the sessions that storage has and Redis has lost", Args: command.Args(0, 0),
		Long: "Bring back, suspended, the sessions that storage has and Redis has lost. If the storage belongs to\n" +
			"another control plane, take it over and lock that one out. That is refused while the other is running.",
		RunE: command.Connected(func(ctx context.Context, c *client.Client, _ []string) error {
			result, err := command.Call(ctx, "recovering sessions", c.Storage.RecoverSessions, &coppicev1.RecoverSessionsRequest{})
			if err != nil {
				return err
			}
			if out.JSON {
				err = out.ShowChange(result)
			} else {
				err = output.PrintLine(fmt.Sprintf("recovered %d sessions; %d were there already", result.GetRecovered(), result.GetPresent()))
			}
			for _, problem := range result.GetProblems() {
				output.Warn("%s", problem)
				err = command.ExitFailed
			}
			return err
		}),
	})
}
