// Package backup saves and restores what the object storage does not hold: the stack's keys, the
// durable records in Redis, and the local vault. A restore is Unpack, a start of the stack, and
// RecoverSessions.
package backup

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"

	"filippo.io/age"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/cmd/coppice/internal/backup/backupfile"
	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/rpc"
	backupv1 "github.com/coppice/coppice/proto/coppice/backup/v1"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
)

const backupAttempts = 10

// savedFiles are the files of the data directory that a backup contains.
var savedFiles = []string{"stack.json", "ca.pem", "ca.key"}

// Create writes a backup of a running control plane to path, or to stdout if path is "-". It
// calls getRecipients, which may prompt, only once a backup is known to be possible. With no
// recipients, the backup is not encrypted.
func Create(ctx context.Context, s *stack.Stack, path string, stdout io.Writer, getRecipients func(context.Context) ([]age.Recipient, error)) error {
	if err := stack.RequireRoot(); err != nil {
		return err
	}
	conf, err := s.Config()
	if (!s.Running() && !s.Unsupervised()) || err != nil || !s.Runs(conf, stack.Credentials) {
		return fmt.Errorf("no control plane is running in %s: run this on a control host that is up, with its --data-dir", s.DataDir)
	}
	if conf.Credentials.PreviousVault.Name != "" {
		return errors.New("the vault is being changed: run `coppice vault migrate` and remove credentials.previous_vault first")
	}
	recipients, err := getRecipients(ctx)
	if err != nil {
		return err
	}
	db, err := database.Open(conf.Redis)
	if err != nil {
		return err
	}
	defer db.Close()
	if err := createKeys(ctx, s, db); err != nil {
		return err
	}
	if err := archiveAuditLog(ctx, s); err != nil {
		s.Logf("The newest audit records are in Redis alone, and a restore would lack them: %s", status.Convert(err).Message())
	}
	saved, err := collect(ctx, s, conf, db)
	if err != nil {
		return err
	}

	var file bytes.Buffer
	if len(recipients) == 0 {
		err = backupfile.Write(&file, saved)
	} else {
		err = backupfile.Encrypt(&file, saved, recipients...)
	}
	if err != nil {
		return err
	}
	if path == "-" {
		_, err = stdout.Write(file.Bytes())
	} else {
		err = writeBackup(path, file.Bytes())
	}
	if err == nil && conf.Snapshotter.Storage.Name == "local" {
		s.Logf("The sessions are not in the backup but in the local storage, which needs a copy of its own.")
	}
	return err
}

// writeBackup replaces a regular file atomically. It writes through a link, a pipe or a device,
// and never replaces one.
func writeBackup(path string, data []byte) error {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return os.WriteFile(path, data, 0o600)
	}
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	return stack.WriteFile(path, data, stack.Owner{Mode: 0o600})
}

// createKeys has the vault create the keys that it would otherwise create on first use, which
// could be after the backup.
func createKeys(ctx context.Context, s *stack.Stack, db *database.DB) error {
	conn, err := rpc.Dial(s.Address(stack.Credentials))
	if err != nil {
		return err
	}
	defer conn.Close()
	owners, err := listOrganisations(ctx, db)
	for _, org := range append(owners, "") {
		if err == nil {
			_, err = credentialsv1.NewKeyServiceClient(conn).WrapKey(ctx, &credentialsv1.WrapKeyRequest{Organisation: org, Key: []byte{0}})
		}
		if code := status.Code(err); code == codes.FailedPrecondition || code == codes.Aborted {
			err = nil // The key is disabled or is the organisation's own, or the organisation has been deleted.
		}
	}
	if err == nil {
		_, err = credentialsv1.NewGrantServiceClient(conn).GetAuthority(ctx, &credentialsv1.GetAuthorityRequest{})
	}
	return err
}

// archiveAuditLog moves the audit log to the storage, which is where a restore finds it.
func archiveAuditLog(ctx context.Context, s *stack.Stack) error {
	conn, err := rpc.Dial(s.Address(stack.Scheduler))
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = backupv1.NewBackupServiceClient(conn).ArchiveAuditLogs(ctx, &backupv1.ArchiveAuditLogsRequest{})
	return err
}

// collect reads Redis and the vault, and reads them again if a secret changed meanwhile.
func collect(ctx context.Context, s *stack.Stack, conf config.Config, db *database.DB) (*backupv1.Backup, error) {
	saved := &backupv1.Backup{CreateTime: timestamppb.Now(), Files: map[string][]byte{}}
	for _, name := range savedFiles {
		if content, err := os.ReadFile(s.DataPath(name)); err == nil {
			saved.Files[name] = content
		} else if !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	for range backupAttempts {
		before, err := secretRevisions(ctx, db)
		if err != nil {
			return nil, err
		}
		if saved.Keys, err = dumpKeys(ctx, db); err != nil {
			return nil, err
		}
		if saved.VaultFiles, err = readVault(localVaultDir(s, conf.Credentials.Vault)); err != nil {
			return nil, err
		}
		if after, err := secretRevisions(ctx, db); maps.Equal(before, after) || err != nil {
			return saved, err
		}
	}
	return nil, errors.New("secrets kept changing while they were being saved: try again")
}

// localVaultDir returns the directory of the local vault plugin, or "" for any other plugin.
func localVaultDir(s *stack.Stack, vault config.Plugin) string {
	if vault.Name != "local" {
		return ""
	}
	if dir, ok := vault.Settings["dir"].(string); ok {
		return dir
	}
	return s.DataPath("state", stack.Credentials.Name, "vault-local")
}

func readVault(dir string) (map[string][]byte, error) {
	if dir == "" {
		return nil, nil
	}
	// An unprivileged service owns the directory, so root must not follow its links out of it.
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	files := map[string][]byte{}
	return files, fs.WalkDir(root.FS(), ".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() && !strings.HasPrefix(entry.Name(), ".") {
			var content []byte
			if content, err = root.ReadFile(path); err == nil {
				files[path] = content
			}
		}
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		return err
	})
}
