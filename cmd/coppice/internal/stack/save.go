package stack

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/cmd/coppice/internal/stack/backup"
	"github.com/coppice/coppice/cmd/coppice/internal/stack/host"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/rpc"
	backupv1 "github.com/coppice/coppice/proto/coppice/backup/v1"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
)

const backupAttempts = 10

// savedFiles are those of the data directory that a backup holds.
var savedFiles = []string{"stack.json", "ca.pem", "ca.key"}

func (s *stack) createBackup(ctx context.Context, path string, encryption backup.Encryption) error {
	if _, err := host.Root(); err != nil {
		return err
	}
	conf, err := s.effective()
	if (!s.running() && !s.apart()) || err != nil || !s.runs(conf, credentials) {
		return fmt.Errorf("no control plane is running in %s: run this on a control host that is up, with its --data-dir", s.dataDir)
	}
	if conf.Credentials.PreviousVault.Name != "" {
		return errors.New("the vault is being changed: run `coppice vault migrate` and remove credentials.previous_vault first")
	}
	recipients, err := encryption.Recipients(ctx)
	if err != nil {
		return err
	}
	db, err := database.Open(conf.Redis)
	if err != nil {
		return err
	}
	defer db.Close()
	if err := s.makeKeysNow(ctx, db); err != nil {
		return err
	}
	if err := s.archiveAuditLog(ctx); err != nil {
		s.say("The newest audit records are in Redis alone, and a restore would lack them: %s", status.Convert(err).Message())
	}
	saved, err := s.gather(ctx, conf, db)
	if err != nil {
		return err
	}

	var file bytes.Buffer
	if len(recipients) == 0 {
		err = backup.Write(&file, saved)
	} else {
		err = backup.Encrypt(&file, saved, recipients...)
	}
	if err != nil {
		return err
	}
	if path == "-" {
		_, err = s.stdout.Write(file.Bytes())
	} else {
		err = writeBackup(path, file.Bytes())
	}
	if err == nil && conf.Snapshotter.Storage.Name == "local" {
		s.say("The sessions are not in the backup but in the local storage, which needs a copy of its own.")
	}
	return err
}

// writeBackup replaces a file in one step, and never replaces a link, a pipe or a device.
func writeBackup(path string, data []byte) error {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return os.WriteFile(path, data, 0o600)
	}
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	return writeFile(path, data, owner{mode: 0o600})
}

// makeKeysNow has the vault make the keys that it otherwise would on first use, which
// may be after the backup.
func (s *stack) makeKeysNow(ctx context.Context, db *database.DB) error {
	conn, err := rpc.Dial(s.address(credentials))
	if err != nil {
		return err
	}
	defer conn.Close()
	owners, err := backup.Organisations(ctx, db)
	for _, org := range append(owners, "") {
		if err == nil {
			_, err = credentialsv1.NewKeyServiceClient(conn).WrapKey(ctx, &credentialsv1.WrapKeyRequest{Organisation: org, Key: []byte{0}})
		}
		if code := status.Code(err); code == codes.FailedPrecondition || code == codes.Aborted {
			err = nil // It is there: disabled, or the organisation's own. Or the organisation is deleted.
		}
	}
	if err == nil {
		_, err = credentialsv1.NewGrantServiceClient(conn).GetAuthority(ctx, &credentialsv1.GetAuthorityRequest{})
	}
	return err
}

// archiveAuditLog moves the audit log to the storage, which is where a restore finds it.
func (s *stack) archiveAuditLog(ctx context.Context) error {
	conn, err := rpc.Dial(s.address(credentials))
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = credentialsv1.NewTrailServiceClient(conn).ArchiveRecords(ctx, &credentialsv1.ArchiveRecordsRequest{})
	return err
}

// gather reads Redis and the vault again until they agree.
func (s *stack) gather(ctx context.Context, conf config.Config, db *database.DB) (*backupv1.Backup, error) {
	saved := &backupv1.Backup{CreateTime: timestamppb.Now(), Files: map[string][]byte{}}
	for _, name := range savedFiles {
		if content, err := os.ReadFile(s.data(name)); err == nil {
			saved.Files[name] = content
		} else if !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	for range backupAttempts {
		before, err := backup.Revisions(ctx, db)
		if err != nil {
			return nil, err
		}
		if saved.Keys, err = backup.Dump(ctx, db); err != nil {
			return nil, err
		}
		if saved.VaultFiles, err = readVault(s.localVault(conf.Credentials.Vault)); err != nil {
			return nil, err
		}
		if after, err := backup.Revisions(ctx, db); maps.Equal(before, after) || err != nil {
			return saved, err
		}
	}
	return nil, errors.New("secrets kept changing while they were being saved: try again")
}

// localVault is where a vault plugin keeps its files, and empty unless it is the local one.
func (s *stack) localVault(vault config.Plugin) string {
	if vault.Name != "local" {
		return ""
	}
	if dir, ok := vault.Settings["dir"].(string); ok {
		return dir
	}
	return s.data("state", credentials.name, "vault-local")
}

func readVault(dir string) (map[string][]byte, error) {
	if dir == "" {
		return nil, nil
	}
	// The service owns the directory, so no link in it is followed out.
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
