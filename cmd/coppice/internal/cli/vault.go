package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func vaultCommand() *cobra.Command {
	var out output
	return parentCommand("vault", "Change the vault that holds secrets and keys", out.addFlags(&cobra.Command{
		Use: "migrate", Short: "Move secrets and keys from the previous vault to the present one", Args: arguments(0, 0),
		Long: "Move secrets and keys from the configuration's credentials.previous_vault to its\n" +
			"credentials.vault, while sessions run. Run again, it does what is left.",
		RunE: connected(func(ctx context.Context, c *client.Client, _ []string) error {
			result, err := call(ctx, "migrating the vault", c.Vault.MigrateVault, &coppicev1.MigrateVaultRequest{})
			if err != nil {
				return err
			}
			if result.GetPreviousVault() == "" {
				warn("there was nothing to move: to change vaults, name the new one in credentials.vault and the old one in credentials.previous_vault, and restart")
			} else {
				warn("the previous vault, %s, is no longer needed: remove credentials.previous_vault and restart", result.GetPreviousVault())
			}
			secrets, keys := result.GetSecrets(), result.GetKeys()
			return out.showLine(result, fmt.Sprintf("%s has all %d secrets and %d data keys; %d and %d were moved now",
				result.GetVault(), secrets.GetTotal(), keys.GetTotal(), secrets.GetMoved(), keys.GetMoved()))
		}),
	}))
}
