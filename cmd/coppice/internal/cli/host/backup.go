package host

import (
	"context"
	"fmt"
	"os"
	"time"

	"filippo.io/age"
	"github.com/spf13/cobra"

	"github.com/coppice/coppice/cmd/coppice/internal/backup/backupfile"
	backupv1 "github.com/coppice/coppice/proto/coppice/backup/v1"
)

func backupCommand(create, restore *cobra.Command) *cobra.Command {
	return parentCommand("backup", "Save and restore what storage does not hold", create, restore, verifyBackupCommand())
}

func verifyBackupCommand() *cobra.Command {
	var decryption decryptionFlags
	cmd := &cobra.Command{
		Use: "verify FILE", Short: "Check that a backup is whole and that your key opens it", Args: cobra.ExactArgs(1),
		Long: "Check that a backup is whole and that your key opens it. It needs no stack and no root, so run it\n" +
			"on another machine to prove that the backup would survive the loss of its host.",
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx, stop := untilSignal(cmd.Context())
			defer stop()
			saved, encrypted, err := readBackup(ctx, args[0], decryption)
			if err != nil {
				return err
			}
			state := "encrypted"
			if !encrypted {
				state = "NOT encrypted"
			}
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "The backup of %s is whole, and %s.\n", saved.GetCreateTime().AsTime().Format(time.RFC3339), state)
			return err
		},
	}
	decryption.register(cmd.Flags())
	return cmd
}

func readBackup(ctx context.Context, path string, decryption decryptionFlags) (_ *backupv1.Backup, encrypted bool, err error) {
	file := os.Stdin
	if path != "-" {
		if file, err = os.Open(path); err != nil {
			return nil, false, err
		}
		defer file.Close()
	}
	return backupfile.Open(file, func(passphrase bool) ([]age.Identity, error) { return decryption.identities(ctx, passphrase) })
}
