package stack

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

	"filippo.io/age"

	"github.com/coppice/coppice/cmd/coppice/internal/stack/backup"
	"github.com/coppice/coppice/cmd/coppice/internal/stack/host"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/database"
	backupv1 "github.com/coppice/coppice/proto/coppice/backup/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// restoringMark is there until a restore has ended, and restoredKeys until Redis has them.
func (s *stack) restoringMark() string { return s.data("restoring") }
func (s *stack) restoredKeys() string  { return s.data("restored-keys") }

func (s *stack) restoreBackup(ctx context.Context, path string, decryption backup.Decryption, flags options) error {
	if _, err := host.Root(); err != nil {
		return err
	}
	conf, err := flags.settings()
	if err != nil {
		return err
	}
	if !exists(s.restoringMark()) || !exists(s.data("stack.json")) {
		saved, _, err := readBackup(ctx, path, decryption)
		if err != nil {
			return err
		}
		if err := s.checkEmpty(ctx, conf); err != nil {
			return err
		}
		if err := s.unpack(saved, conf); err != nil {
			return err
		}
	}
	if err := s.up(ctx, flags, true); err != nil {
		return err
	}
	api, err := s.connect(outageTime)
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
		s.say("The storage has no sessions. If it should have, run `coppice down`, and restore again with the right snapshotter.storage in --config.")
		return nil
	}
	s.say("%d sessions are back.", back)
	if problems := result.GetProblems(); len(problems) > 0 {
		return fmt.Errorf("these are not; `coppice storage recover` tries again\n%s", strings.Join(problems, "\n"))
	}
	return os.Remove(s.restoringMark())
}

func readBackup(ctx context.Context, path string, decryption backup.Decryption) (_ *backupv1.Backup, encrypted bool, err error) {
	file := os.Stdin
	if path != "-" {
		if file, err = os.Open(path); err != nil {
			return nil, false, err
		}
		defer file.Close()
	}
	return backup.Open(file, func(passphrase bool) ([]age.Identity, error) { return decryption.Identities(ctx, passphrase) })
}

// checkEmpty refuses to restore over anything.
func (s *stack) checkEmpty(ctx context.Context, conf config.Config) error {
	switch vault := s.restoredVault(conf); {
	case conf.Fleet.Joined():
		return errors.New("a backup is restored on a control host, and nodes then join it")
	case exists(s.data("stack.json")):
		return fmt.Errorf("%s has a stack: restore into another --data-dir", s.dataDir)
	case vault != "" && exists(filepath.Join(vault, "master.key")) && !exists(s.restoringMark()):
		return fmt.Errorf("%s has a vault: name an empty directory in the vault's settings", vault)
	}
	if err := s.preflight(conf); err != nil || s.runs(conf, redis) {
		return err
	}
	db, err := database.Open(conf.Redis)
	if err != nil {
		return err
	}
	defer db.Close()
	orgs, err := backup.Organisations(ctx, db)
	if len(orgs) > 0 {
		return errors.New("the Redis at redis.url has a deployment's records: restore into an empty one")
	}
	return err
}

func (s *stack) restoredVault(conf config.Config) string {
	return cmp.Or(s.localVault(conf.Credentials.PreviousVault), s.localVault(conf.Credentials.Vault))
}

// unpack writes stack.json last, which says that the rest is there.
func (s *stack) unpack(saved *backupv1.Backup, conf config.Config) error {
	vault := s.restoredVault(conf)
	if len(saved.GetVaultFiles()) > 0 && vault == "" {
		return errors.New("the backup holds a local vault: name local in credentials.vault or credentials.previous_vault")
	} else if len(saved.GetVaultFiles()) == 0 && conf.Credentials.Vault.Name == "local" {
		return errors.New("the backup is of a stack with another vault than the local one: pass --config with its credentials.vault")
	}
	ids, err := parseIdentity(saved.GetFiles()["stack.json"], "the backup's stack.json")
	if err != nil {
		return err
	}
	var keys bytes.Buffer
	private := owner{mode: 0o600}
	err = errors.Join(
		os.MkdirAll(s.dataDir, 0o755), os.MkdirAll(s.data("state"), 0o711), writeFile(s.restoringMark(), nil, private),
		backup.Write(&keys, &backupv1.Backup{Keys: saved.GetKeys()}), writeFile(s.restoredKeys(), keys.Bytes(), private))
	for name, mode := range map[string]fs.FileMode{"ca.pem": 0o644, "ca.key": 0o600} {
		if content, ok := saved.GetFiles()[name]; ok {
			err = errors.Join(err, writeFile(s.data(name), content, owner{mode: mode}))
		}
	}
	user, group := ids.user(credentials), ids.group(credentials)
	for path, content := range saved.GetVaultFiles() {
		for dir := filepath.Dir(path); err == nil; dir = filepath.Dir(dir) {
			if err = makeDir(filepath.Join(vault, dir), owner{user, group, 0o700}); dir == "." {
				break
			}
		}
		err = errors.Join(err, writeFile(filepath.Join(vault, path), content, owner{user, group, 0o600}))
	}
	if err != nil {
		return err
	}
	return s.writeIdentity(ids)
}

// loadRestoredKeys gives Redis the keys of a backup, if one waits, before any service reads it.
func (s *stack) loadRestoredKeys(ctx context.Context, conf config.Config) error {
	saved, _, err := readBackup(ctx, s.restoredKeys(), backup.Decryption{})
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	db, err := database.Open(conf.Redis)
	if err != nil {
		return err
	}
	defer db.Close()
	if err := backup.Load(ctx, db, saved.GetKeys()); err != nil {
		return err
	}
	return os.Remove(s.restoredKeys())
}
