package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/vault"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
)

// slash stands for "/" in the name of a secret's file, which holds the secret's
// version, a newline and its value.
const slash = "+"

func secretFile(name string) (string, error) {
	return filepath.Join(secretsDir, strings.ReplaceAll(name, "/", slash)), vault.CheckSecretName(name)
}

func (v *fileVault) PutSecret(_ context.Context, req *vaultv1.PutSecretRequest) (*vaultv1.PutSecretResponse, error) {
	file, err := secretFile(req.GetName())
	if err != nil {
		return nil, err
	}
	if err := vault.CheckSize(req.GetValue(), vault.MaxSecretSize); err != nil {
		return nil, err
	}
	version := rand.Text()
	err = v.write(file, append([]byte(version+"\n"), req.GetValue()...))
	return &vaultv1.PutSecretResponse{Version: version}, v.toStatus(err)
}

func (v *fileVault) GetSecret(_ context.Context, req *vaultv1.GetSecretRequest) (*vaultv1.GetSecretResponse, error) {
	file, err := secretFile(req.GetName())
	if err != nil {
		return nil, err
	}
	content, err := v.read(file)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, status.Errorf(codes.NotFound, "there is no secret %s", req.GetName())
	}
	version, value, _ := bytes.Cut(content, []byte("\n"))
	return &vaultv1.GetSecretResponse{Value: value, Version: string(version)}, v.toStatus(err)
}

func (v *fileVault) DeleteSecret(_ context.Context, req *vaultv1.DeleteSecretRequest) (*vaultv1.DeleteSecretResponse, error) {
	file, err := secretFile(req.GetName())
	if err != nil {
		return nil, err
	}
	if err := os.Remove(v.path(file)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, v.toStatus(err)
	}
	return &vaultv1.DeleteSecretResponse{}, v.toStatus(syncDir(v.path(secretsDir)))
}

func (v *fileVault) ListSecrets(_ context.Context, req *vaultv1.ListSecretsRequest) (*vaultv1.ListSecretsResponse, error) {
	entries, err := os.ReadDir(v.path(secretsDir))
	if err != nil {
		return nil, v.toStatus(err)
	}
	size := int(req.GetPageSize())
	if size == 0 || size > vault.MaxPageSize {
		size = vault.MaxPageSize
	}
	page := &vaultv1.ListSecretsResponse{}
	for _, entry := range entries {
		name := strings.ReplaceAll(entry.Name(), slash, "/")
		if entry.Name() < req.GetPageToken() || !strings.HasPrefix(name, req.GetPrefix()) || vault.CheckSecretName(name) != nil {
			continue
		}
		if len(page.Names) == size {
			page.NextPageToken = entry.Name()
			break
		}
		page.Names = append(page.Names, name)
	}
	return page, nil
}
