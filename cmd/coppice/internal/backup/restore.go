package backup

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/coppice/coppice/cmd/coppice/internal/backup/backupfile"
	"github.com/coppice/coppice/cmd/coppice/internal/hostsetup"
	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/database"
	backupv1 "github.com/coppice/coppice/proto/coppice/backup/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// pendingKeysFile holds a backup's Redis keys until they have been loaded.
func pendingKeysFile(s *stack.Stack) string { return s.DataPath("restored-keys") }

// Unpack is the first step of a restore: it writes a backup's files into an empty data
// directory. If an unfinished restore has done that already, it does not call read.
func Unpack(ctx context.Context, s *stack.Stack, conf config.Config, read func() (*backupv1.Backup, error)) error {
	if stack.Exists(s.RestoreMarker()) && stack.Exists(s.DataPath("stack.json")) {
		return nil
	}
	saved, err := read()
	if err != nil {
		return err
	}
	if err := checkEmpty(ctx, s, conf); err != nil {
		return err
	}
	return writeFiles(s, saved, conf)
}

// checkEmpty refuses to restore over anything.
func checkEmpty(ctx context.Context, s *stack.Stack, conf config.Config) error {
	switch vault := restoredVaultDir(s, conf); {
	case conf.Fleet.Joined():
		return errors.New("a backup is restored on a control host, and nodes then join it")
	case stack.Exists(s.DataPath("stack.json")):
		return fmt.Errorf("%s has a stack: restore into another --data-dir", s.DataDir)
	case vault != "" && stack.Exists(filepath.Join(vault, "master.key")) && !stack.Exists(s.RestoreMarker()):
		return fmt.Errorf("%s has a vault: name an empty directory in the vault's settings", vault)
	}
	if err := hostsetup.Preflight(s, conf); err != nil || s.Runs(conf, stack.Redis) {
		return err
	}
	db, err := database.Open(conf.Redis)
	if err != nil {
		return err
	}
	defer db.Close()
	orgs, err := listOrganisations(ctx, db)
	if len(orgs) > 0 {
		return errors.New("the Redis at redis.url has a deployment's records: restore into an empty one")
	}
	return err
}

func restoredVaultDir(s *stack.Stack, conf config.Config) string {
	return cmp.Or(localVaultDir(s, conf.Credentials.PreviousVault), localVaultDir(s, conf.Credentials.Vault))
}

// writeFiles writes stack.json last, so that its presence shows that the other files are
// complete.
func writeFiles(s *stack.Stack, saved *backupv1.Backup, conf config.Config) error {
	vault := restoredVaultDir(s, conf)
	if len(saved.GetVaultFiles()) > 0 && vault == "" {
		return errors.New("the backup holds a local vault: name local in credentials.vault or credentials.previous_vault")
	} else if len(saved.GetVaultFiles()) == 0 && conf.Credentials.Vault.Name == "local" {
		return errors.New("the backup is of a stack with another vault than the local one: pass --config with its credentials.vault")
	}
	ids, err := stack.ParseIdentity(saved.GetFiles()["stack.json"], "the backup's stack.json")
	if err != nil {
		return err
	}
	var keys bytes.Buffer
	private := stack.Owner{Mode: 0o600}
	err = errors.Join(
		os.MkdirAll(s.DataDir, 0o755), os.MkdirAll(s.DataPath("state"), 0o711), stack.WriteFile(s.RestoreMarker(), nil, private),
		backupfile.Write(&keys, &backupv1.Backup{Keys: saved.GetKeys()}), stack.WriteFile(pendingKeysFile(s), keys.Bytes(), private))
	for name, mode := range map[string]fs.FileMode{"ca.pem": 0o644, "ca.key": 0o600} {
		if content, ok := saved.GetFiles()[name]; ok {
			err = errors.Join(err, stack.WriteFile(s.DataPath(name), content, stack.Owner{Mode: mode}))
		}
	}
	user, group := ids.User(stack.Credentials), ids.Group(stack.Credentials)
	for path, content := range saved.GetVaultFiles() {
		for dir := filepath.Dir(path); err == nil; dir = filepath.Dir(dir) {
			if err = stack.MakeDir(filepath.Join(vault, dir), stack.Owner{User: user, Group: group, Mode: 0o700}); dir == "." {
				break
			}
		}
		err = errors.Join(err, stack.WriteFile(filepath.Join(vault, path), content, stack.Owner{User: user, Group: group, Mode: 0o600}))
	}
	if err != nil {
		return err
	}
	return s.WriteIdentity(ids)
}

// LoadPendingKeys writes the keys that Unpack left, if any, to Redis. The supervisor calls it
// after Redis has started and before any service reads it.
func LoadPendingKeys(ctx context.Context, s *stack.Stack, conf config.Config) error {
	file, err := os.Open(pendingKeysFile(s))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer file.Close()
	saved, err := backupfile.Read(file)
	if err != nil {
		return err
	}
	db, err := database.Open(conf.Redis)
	if err != nil {
		return err
	}
	defer db.Close()
	if err := loadKeys(ctx, db, saved.GetKeys()); err != nil {
		return err
	}
	return os.Remove(pendingKeysFile(s))
}

// RecoverSessions is the last step of a restore. It has the running stack recover every session
// in its storage.
func RecoverSessions(ctx context.Context, s *stack.Stack) error {
	api, err := s.Connect(stack.OutageTimeout)
	if err != nil {
		return err
	}
	defer api.Close()
	result, err := api.Storage.RecoverSessions(ctx, &coppicev1.RecoverSessionsRequest{})
	if err != nil {
		return err
	}
	back := result.GetRecovered() + result.GetPresent()
	if back == 0 && len(result.GetProblems()) == 0 {
		s.Logf("The storage has no sessions. If it should have, run `coppice down`, and restore again with the right snapshotter.storage in --config.")
		return nil
	}
	s.Logf("%d sessions are back.", back)
	if problems := result.GetProblems(); len(problems) > 0 {
		return fmt.Errorf("these sessions could not be recovered; `coppice storage recover` tries again\n%s", strings.Join(problems, "\n"))
	}
	return os.Remove(s.RestoreMarker())
}
