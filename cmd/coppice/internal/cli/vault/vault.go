// Package vault holds the command that migrates to another vault.
package vault

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Command returns `vault`.
func Command() *cobra.Command {
	var out output.Format
	return command.Parent("vault", "Change the vault that holds secrets and keys", out.AddFlags(&cobra.Command{
		Use: "migrate", Short: "Move secrets and keys from the previous vault to the present one", Args: command.Args(0, 0),
		Long: "Move secrets and keys from the configuration's credentials.previous_vault to its\n" +
			"credentials.vault, while sessions run. Run again, it does what is left.",
		RunE: command.Connected(func(ctx context.Context, c *client.Client, _ []string) error {
			result, err := command.Call(ctx, "migrating the vault", c.Vault.MigrateVault, &coppicev1.MigrateVaultRequest{})
			if err != nil {
				return err
			}
			if result.GetPreviousVault() == "" {
				output.Warn("there was nothing to move: to change vaults, name the new one in credentials.vault and the old one in credentials.previous_vault, and restart")
			} else {
				output.Warn("the previous vault, %s, is no longer needed: remove credentials.previous_vault and restart", result.GetPreviousVault())
			}
			secrets, keys := result.GetSecrets(), result.GetKeys()
			return out.ShowLine(result, fmt.Sprintf("%s has all %d secrets and %d data keys; %d and %d were moved now",
				result.GetVault(), secrets.GetTotal(), keys.GetTotal(), secrets.GetMoved(), keys.GetMoved()))
		}),
	}))
}
