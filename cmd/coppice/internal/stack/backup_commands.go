package stack

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/cmd/coppice/internal/stack/backup"
)

func backupCommand() *cobra.Command {
	return parentCommand("backup", "Save and restore what storage does not hold", createBackupCommand(), restoreBackupCommand(), verifyBackupCommand())
}

func createBackupCommand() *cobra.Command {
	var encryption backup.Encryption
	cmd := &cobra.Command{
		Use: "create FILE", Short: "Save organisations, keys, policies, secrets and the local vault", Args: cobra.ExactArgs(1),
		Long: "Save what storage does not hold: organisations, keys, policies, secrets and the local vault.\n" +
			"The file, or with - standard output, is encrypted with age: to public keys, or with a passphrase,\n" +
			"which is asked for unless a flag says otherwise. Keep the private key or passphrase off this host too.",
		Example: "  sudo coppice backup create coppice.backup\n  sudo coppice backup create coppice.backup -R ~/.ssh/id_ed25519.pub",
	}
	encryption.Register(cmd.Flags())
	return stackCommand(cmd, func(ctx context.Context, s *stack) error { return s.createBackup(ctx, cmd.Flags().Arg(0), encryption) })
}

func restoreBackupCommand() *cobra.Command {
	var flags options
	var decryption backup.Decryption
	cmd := &cobra.Command{
		Use: "restore FILE", Short: "Start a stack from a backup, with every session that its storage has", Args: cobra.ExactArgs(1),
		Long: "Start a stack in an empty data directory from a backup, or with - from standard input, and bring back\n" +
			"every session that its storage has. It takes the flags of `up`. Run again, it does what is left.",
	}
	flags.register(cmd)
	decryption.Register(cmd.Flags())
	return stackCommand(cmd, func(ctx context.Context, s *stack) error {
		return s.restoreBackup(ctx, cmd.Flags().Arg(0), decryption, flags)
	})
}

func verifyBackupCommand() *cobra.Command {
	var decryption backup.Decryption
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
	decryption.Register(cmd.Flags())
	return cmd
}
