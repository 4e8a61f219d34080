package main

import (
	"bytes"
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/gofrs/flock"
	"github.com/google/renameio/v2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/vault"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
)

const (
	masterFile = "master.key"
	secretsDir = "secrets"
	keysDir    = "keys"
	keySize    = 32
	// header begins every file and ciphertext. Its last byte is the format's version.
	header = "cpvault\x01"
)

type fileVault struct {
	vaultv1.UnimplementedVaultServiceServer
	dir    string
	master []byte
}

func (v *fileVault) Configure(_ context.Context, setup vault.Setup) error {
	settings := struct {
		Dir string `json:"dir"`
	}{Dir: setup.StateDir}
	if err := setup.Decode(&settings); err != nil {
		return err
	}
	if !filepath.IsAbs(settings.Dir) {
		return status.Errorf(codes.InvalidArgument, "settings: dir must be an absolute path, not %q", settings.Dir)
	}
	v.dir = settings.Dir
	for _, dir := range []string{secretsDir, keysDir} {
		if err := os.MkdirAll(v.path(dir), 0o700); err != nil {
			return v.toStatus(err)
		}
	}
	return v.toStatus(v.locked(v.loadMaster))
}

func (v *fileVault) loadMaster() error {
	path := v.path(masterFile)
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return v.createMaster()
	}
	if err != nil {
		return err
	}
	if info.Mode().Perm()&0o077 != 0 {
		return status.Errorf(codes.FailedPrecondition, "others can read the master key: run `chmod 600 %s`", path)
	}
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	// The master key's format version applies to the whole directory.
	if last := len(header) - 1; len(content) > last && string(content[:last]) == header[:last] && content[last] > header[last] {
		return status.Errorf(codes.Unimplemented, "%s has format %d, and this plugin reads %d: upgrade Coppice", path, content[last], header[last])
	}
	master, ok := bytes.CutPrefix(content, []byte(header))
	if !ok || len(master) != keySize {
		return status.Errorf(codes.DataLoss, "%s is not a master key: restore it from a backup", path)
	}
	v.master = master
	return nil
}

func (v *fileVault) createMaster() error {
	for _, dir := range []string{secretsDir, keysDir} {
		entries, err := os.ReadDir(v.path(dir))
		if err != nil {
			return err
		}
		if len(entries) > 0 {
			return status.Errorf(codes.DataLoss, "%s is missing, and the vault cannot be read without it: restore it from a backup", v.path(masterFile))
		}
	}
	v.master = newKey()
	if err := writeFile(v.path(masterFile), append([]byte(header), v.master...)); err != nil {
		return err
	}
	return syncDir(filepath.Dir(v.dir))
}

func (v *fileVault) path(name string) string {
	return filepath.Join(v.dir, name)
}

// locked runs create while no other process or call is creating a key.
func (v *fileVault) locked(create func() error) error {
	lock := flock.New(v.path("lock"))
	if err := lock.Lock(); err != nil {
		return err
	}
	defer lock.Close()
	return create()
}

// write encrypts content with its name as associated data, so that files cannot be swapped.
func (v *fileVault) write(name string, content []byte) error {
	sealed, err := seal(v.master, content, []byte(name))
	if err != nil {
		return err
	}
	return writeFile(v.path(name), sealed)
}

func (v *fileVault) read(name string) ([]byte, error) {
	sealed, err := os.ReadFile(v.path(name))
	if errors.Is(err, fs.ErrNotExist) {
		// An unmounted directory is an outage. It must not look as if every key were revoked.
		if _, err := os.Stat(v.path(masterFile)); err != nil {
			return nil, status.Errorf(codes.Unavailable, "the local vault is out of reach: %v", err)
		}
	}
	if err != nil {
		return nil, err
	}
	content, err := open(v.master, sealed, []byte(name))
	if err != nil {
		return nil, status.Errorf(codes.DataLoss, "%s is damaged, or belongs to another master key: restore it from a backup", v.path(name))
	}
	return content, nil
}

// toStatus converts a filesystem error to the contract's error.
func (v *fileVault) toStatus(err error) error {
	if _, ok := status.FromError(err); ok {
		return err
	}
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
		return status.Errorf(codes.ResourceExhausted, "the disk that holds %s is full: free some space on it", v.dir)
	}
	return status.Errorf(codes.Unavailable, "local vault: %v", err)
}

func writeFile(path string, content []byte) error {
	dir := filepath.Dir(path)
	if err := renameio.WriteFile(path, content, 0o600, renameio.WithTempDir(dir)); err != nil {
		return err
	}
	return syncDir(dir)
}

func syncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.Sync()
}

func newKey() []byte {
	key := make([]byte, keySize)
	rand.Read(key)
	return key
}

func newAEAD(key []byte) (cipher.AEAD, error) {
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	return cipher.NewGCMWithRandomNonce(block)
}

func seal(key, plaintext, associatedData []byte) ([]byte, error) {
	aead, err := newAEAD(key)
	if err != nil {
		return nil, err
	}
	return aead.Seal([]byte(header), nil, plaintext, associatedData), nil
}

func open(key, sealed, associatedData []byte) ([]byte, error) {
	aead, err := newAEAD(key)
	if err != nil {
		return nil, err
	}
	ciphertext, ok := bytes.CutPrefix(sealed, []byte(header))
	if !ok {
		return nil, errors.New("unknown format")
	}
	return aead.Open(nil, nil, ciphertext, associatedData)
}
