package host

import (
	"context"
	"os"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/cmd/coppice/internal/backup"
	"github.com/coppice/coppice/cmd/coppice/internal/hostsetup"
	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	backupv1 "github.com/coppice/coppice/proto/coppice/backup/v1"
)

func createBackupCommand() *cobra.Command {
	var encryption encryptionFlags
	cmd := &cobra.Command{
		Use: "create FILE", Short: "Save organisations, keys, policies, secrets and the local vault", Args: cobra.ExactArgs(1),
		Long: "Save what storage does not hold: organisations, keys, policies, secrets and the local vault.\n" +
			"The file, or with - standard output, is encrypted with age: to public keys, or with a passphrase,\n" +
			"which is asked for unless a flag says otherwise. Keep the private key or passphrase off this host too.",
		Example: "  sudo coppice backup create coppice.backup\n  sudo coppice backup create coppice.backup -R ~/.ssh/id_ed25519.pub",
	}
	encryption.register(cmd.Flags())
	return stackCommand(cmd, func(ctx context.Context, s *stack.Stack) error {
		return backup.Create(ctx, s, cmd.Flags().Arg(0), os.Stdout, encryption.resolve)
	})
}

func restoreBackupCommand() *cobra.Command {
	var decryption decryptionFlags
	cmd := &cobra.Command{
		Use: "restore FILE", Short: "Start a stack from a backup, with every session that its storage has", Args: cobra.ExactArgs(1),
		Long: "Start a stack in an empty data directory from a backup, or with - from standard input, and bring back\n" +
			"every session that its storage has. It takes the flags of `up`. Run again, it does what is left.",
	}
	opts := addStackFlags(cmd)
	decryption.register(cmd.Flags())
	return stackCommand(cmd, func(ctx context.Context, s *stack.Stack) error {
		return restore(ctx, s, cmd.Flags().Arg(0), decryption, *opts)
	})
}

func restore(ctx context.Context, s *stack.Stack, path string, decryption decryptionFlags, opts hostsetup.Options) error {
	if err := stack.RequireRoot(); err != nil {
		return err
	}
	conf, err := opts.Settings()
	if err != nil {
		return err
	}
	if err := backup.Unpack(ctx, s, conf, func() (*backupv1.Backup, error) {
		saved, _, err := readBackup(ctx, path, decryption)
		return saved, err
	}); err != nil {
		return err
	}
	if err := up(ctx, s, opts, true, false); err != nil {
		return err
	}
	return backup.RecoverSessions(ctx, s)
}
