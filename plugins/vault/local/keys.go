package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/vault"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
)

// disabledSuffix names a file that an operator puts beside a key to disable it.
const disabledSuffix = ".disabled"

func (v *fileVault) WrapKey(_ context.Context, req *vaultv1.WrapKeyRequest) (*vaultv1.WrapKeyResponse, error) {
	if err := vault.CheckSize(req.GetPlaintext(), vault.MaxDataKeySize); err != nil {
		return nil, err
	}
	var key []byte
	err := v.locked(func() (err error) {
		key, err = v.key(req.GetKeyName(), req.GetCreateKey())
		return err
	})
	if err != nil {
		return nil, v.toStatus(err)
	}
	ciphertext, err := seal(key, req.GetPlaintext(), encodeContext(req.GetContext()))
	return &vaultv1.WrapKeyResponse{Ciphertext: ciphertext}, v.toStatus(err)
}

func (v *fileVault) UnwrapKey(_ context.Context, req *vaultv1.UnwrapKeyRequest) (*vaultv1.UnwrapKeyResponse, error) {
	key, err := v.key(req.GetKeyName(), false)
	if err != nil {
		return nil, v.toStatus(err)
	}
	plaintext, err := open(key, req.GetCiphertext(), encodeContext(req.GetContext()))
	if err != nil {
		return nil, status.Errorf(codes.DataLoss, "the wrapped key is damaged, or was not wrapped under %s for this purpose", req.GetKeyName())
	}
	return &vaultv1.UnwrapKeyResponse{Plaintext: plaintext}, nil
}

func (v *fileVault) DeleteKey(_ context.Context, req *vaultv1.DeleteKeyRequest) (*vaultv1.DeleteKeyResponse, error) {
	if err := vault.CheckKeyName(req.GetKeyName()); err != nil {
		return nil, err
	}
	if err := os.Remove(v.path(filepath.Join(keysDir, req.GetKeyName()))); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, v.toStatus(err)
	}
	return &vaultv1.DeleteKeyResponse{}, v.toStatus(syncDir(v.path(keysDir)))
}

func (v *fileVault) key(name string, create bool) ([]byte, error) {
	if err := vault.CheckKeyName(name); err != nil {
		return nil, err
	}
	file := filepath.Join(keysDir, name)
	marker := v.path(file + disabledSuffix)
	if _, err := os.Lstat(marker); err == nil {
		return nil, status.Errorf(codes.FailedPrecondition, "the key %s is disabled: remove %s to enable it", name, marker)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	key, err := v.read(file)
	if !errors.Is(err, fs.ErrNotExist) {
		return key, err
	}
	if !create {
		return nil, status.Errorf(codes.FailedPrecondition, "the vault in %s has no key %s: restore the vault from a backup", v.dir, name)
	}
	key = newKey()
	return key, v.write(file, key)
}

// encodeContext encodes a context unambiguously. It is a stored format.
func encodeContext(pairs map[string]string) []byte {
	var encoded []byte
	for _, name := range slices.Sorted(maps.Keys(pairs)) {
		encoded = fmt.Appendf(encoded, "%d:%s%d:%s", len(name), name, len(pairs[name]), pairs[name])
	}
	return encoded
}
