package main

import (
	"context"
	"encoding/base64"
	"fmt"
	"net/http"
	"path"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/vault"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
)

const entryFormat = "1"

// entry is a secret as KV holds it. It is a stored format.
type entry struct {
	Format string `json:"format"`
	Base64 string `json:"base64"`
}

type kvVersion struct {
	Number  int    `json:"version"`
	Created string `json:"created_time"`
}

// String includes the time, since version numbers restart after a deletion.
func (k kvVersion) String() string {
	return fmt.Sprintf("%d@%s", k.Number, k.Created)
}

func (v *hashicorpVault) kvPath(section, name string) string {
	return path.Join(v.KVMount, section, v.Prefix, name)
}

func (v *hashicorpVault) PutSecret(ctx context.Context, req *vaultv1.PutSecretRequest) (*vaultv1.PutSecretResponse, error) {
	if err := vault.CheckSecretName(req.GetName()); err != nil {
		return nil, err
	}
	if err := vault.CheckSize(req.GetValue(), vault.MaxSecretSize); err != nil {
		return nil, err
	}
	encoded := base64.StdEncoding.EncodeToString(req.GetValue())
	var written struct{ Data kvVersion }
	err := v.call(ctx, request{
		method: http.MethodPost,
		path:   v.kvPath("data", req.GetName()),
		body:   map[string]entry{"data": {Format: entryFormat, Base64: encoded}},
		secret: encoded,
	}, &written)
	if err == nil && written.Data.Number == 0 {
		// KV version 1 accepts the write, but nothing else would find or delete it.
		_ = v.call(ctx, request{method: http.MethodDelete, path: v.kvPath("data", req.GetName())}, nil)
		err = fmt.Errorf("%s/ is not KV version 2: set kv_mount to a mount that is", v.KVMount)
	}
	if err != nil {
		return nil, v.unavailable(ctx, err)
	}
	return &vaultv1.PutSecretResponse{Version: written.Data.String()}, nil
}

func (v *hashicorpVault) GetSecret(ctx context.Context, req *vaultv1.GetSecretRequest) (*vaultv1.GetSecretResponse, error) {
	if err := vault.CheckSecretName(req.GetName()); err != nil {
		return nil, err
	}
	var read struct {
		Data struct {
			Data     entry
			Metadata kvVersion
		}
	}
	err := v.call(ctx, request{method: http.MethodGet, path: v.kvPath("data", req.GetName())}, &read)
	if isNotFound(err) {
		return nil, status.Errorf(codes.NotFound, "there is no secret %s", req.GetName())
	}
	if err != nil {
		return nil, v.unavailable(ctx, err)
	}
	if format, _ := strconv.Atoi(read.Data.Data.Format); format > 1 {
		return nil, status.Errorf(codes.Unimplemented, "%s has format %d, and this plugin reads %s: upgrade Coppice", v.kvPath("data", req.GetName()), format, entryFormat)
	}
	value, err := base64.StdEncoding.DecodeString(read.Data.Data.Base64)
	if err != nil || len(value) == 0 || read.Data.Data.Format != entryFormat {
		return nil, status.Errorf(codes.DataLoss, "%s was not written by Coppice: set the secret again", v.kvPath("data", req.GetName()))
	}
	return &vaultv1.GetSecretResponse{Value: value, Version: read.Data.Metadata.String()}, nil
}

func (v *hashicorpVault) DeleteSecret(ctx context.Context, req *vaultv1.DeleteSecretRequest) (*vaultv1.DeleteSecretResponse, error) {
	if err := vault.CheckSecretName(req.GetName()); err != nil {
		return nil, err
	}
	// Deleting the data would only hide the newest version.
	if err := v.call(ctx, request{method: http.MethodDelete, path: v.kvPath("metadata", req.GetName())}, nil); err != nil {
		return nil, v.unavailable(ctx, err)
	}
	return &vaultv1.DeleteSecretResponse{}, nil
}

func (v *hashicorpVault) ListSecrets(ctx context.Context, req *vaultv1.ListSecretsRequest) (*vaultv1.ListSecretsResponse, error) {
	size := int(req.GetPageSize())
	if size == 0 || size > vault.MaxPageSize {
		size = vault.MaxPageSize
	}
	page := &vaultv1.ListSecretsResponse{}
	if err := v.listFolder(ctx, req, "", size, page); err != nil {
		return nil, v.unavailable(ctx, err)
	}
	return page, nil
}

// listFolder adds a folder's names to page in byte order, so that a page's token can be
// its first name. KV lists one whole folder at a time, and ends subfolders with "/".
func (v *hashicorpVault) listFolder(ctx context.Context, req *vaultv1.ListSecretsRequest, folder string, size int, page *vaultv1.ListSecretsResponse) error {
	var listed struct{ Data struct{ Keys []string } }
	if err := v.call(ctx, request{method: methodList, path: v.kvPath("metadata", folder)}, &listed); err != nil && !isNotFound(err) {
		return err
	}
	prefix, from := req.GetPrefix(), req.GetPageToken()
	for _, key := range slices.Sorted(slices.Values(listed.Data.Keys)) {
		name := folder + key
		bare, isFolder := strings.CutSuffix(name, "/")
		matches := strings.HasPrefix(name, prefix) || isFolder && strings.HasPrefix(prefix, name)
		due := name >= from || isFolder && strings.HasPrefix(from, name)
		switch {
		case !matches || !due || vault.CheckSecretName(bare) != nil:
		case len(page.Names) == size:
			page.NextPageToken = name
			return nil
		case isFolder:
			if err := v.listFolder(ctx, req, name, size, page); err != nil || page.GetNextPageToken() != "" {
				return err
			}
		default:
			page.Names = append(page.Names, name)
		}
	}
	return nil
}
