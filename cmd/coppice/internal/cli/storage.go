package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func storageCommand() *cobra.Command {
	return parentCommand("storage", "Change the storage that holds sessions, or recover them from it", storageMigrateCommand(), storageRecoverCommand())
}

func storageMigrateCommand() *cobra.Command {
	var out output
	return out.addFlags(&cobra.Command{
		Use: "migrate", Short: "Copy everything from the previous storage to the present one", Args: arguments(0, 0),
		Long: "Copy everything from the configuration's snapshotter.previous_storage to its snapshotter.storage,\n" +
			"and read each copy back, while sessions run. Run again, it does what is left.",
		RunE: connected(func(ctx context.Context, c *client.Client, _ []string) error {
			result, err := call(ctx, "migrating the storage", c.Storage.MigrateStorage, &coppicev1.MigrateStorageRequest{})
			if err != nil {
				return err
			}
			if result.GetPreviousStorage() == "" {
				warn("there was nothing to move: to change storage, name the new one in snapshotter.storage and the old one in snapshotter.previous_storage, and restart")
			} else {
				warn("the previous storage, %s, is no longer needed: remove snapshotter.previous_storage and restart", result.GetPreviousStorage())
			}
			return out.showLine(result, fmt.Sprintf("%s has all %d objects; %d, of %s, were moved now",
				result.GetStorage(), result.GetObjects().GetTotal(), result.GetObjects().GetMoved(), formatSize(result.GetMovedBytes())))
		}),
	})
}

func storageRecoverCommand() *cobra.Command {
	var out output
	return out.addFlags(&cobra.Command{
		Use: "recover", Short: "Bring back the sessions that storage has and Redis has lost", Args: arguments(0, 0),
		Long: "Bring back, suspended, the sessions that storage has and Redis has lost. If the storage belongs to\n" +
			"another control plane, take it over and lock that one out. That is refused while the other is running.",
		RunE: connected(func(ctx context.Context, c *client.Client, _ []string) error {
			result, err := call(ctx, "recovering sessions", c.Storage.RecoverSessions, &coppicev1.RecoverSessionsRequest{})
			if err != nil {
				return err
			}
			if out.json {
				err = out.showChange(result)
			} else {
				err = printLine(fmt.Sprintf("recovered %d sessions; %d were there already", result.GetRecovered(), result.GetPresent()))
			}
			for _, problem := range result.GetProblems() {
				warn("%s", problem)
				err = exitCode(exitFailed)
			}
			return err
		}),
	})
}
