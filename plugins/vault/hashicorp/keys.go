package main

import (
	"context"
	"encoding/base64"
	"errors"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/vault"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
)

var (
	// keyPath matches MOUNT/keys/NAME, a key on a Transit mount of its own.
	keyPath = regexp.MustCompile(`^(.+)/keys/(\w(?:[\w.-]*\w)?)$`)
	// aeadKeyTypes are the key types that take associated data.
	aeadKeyTypes = []string{"aes256-gcm96", "aes128-gcm96", "chacha20-poly1305", "xchacha20-poly1305"}
)

type transitKey struct{ mount, name string }

func (k transitKey) path(action string) string { return k.mount + "/" + action + "/" + k.name }

func (v *hashicorpVault) transitKey(name string) (transitKey, error) {
	if parts := keyPath.FindStringSubmatch(name); parts != nil && plainPath.MatchString(name) && len(name) <= vault.MaxNameLength {
		return transitKey{mount: parts[1], name: parts[2]}, nil
	}
	if err := vault.CheckKeyName(name); err != nil {
		return transitKey{}, err
	}
	if strings.Trim(name, "-") != name {
		// Transit allows no hyphen at either end. The contract's names have no dots, so this cannot
		// clash.
		name = "_." + name + "._"
	}
	return transitKey{mount: v.TransitMount, name: name}, nil
}

func (v *hashicorpVault) WrapKey(ctx context.Context, req *vaultv1.WrapKeyRequest) (*vaultv1.WrapKeyResponse, error) {
	key, err := v.transitKey(req.GetKeyName())
	if err != nil {
		return nil, err
	}
	if err := vault.CheckSize(req.GetPlaintext(), vault.MaxDataKeySize); err != nil {
		return nil, err
	}
	if v.Foreign != nil {
		// If the token cannot look itself up, a revoked key would later be mistaken for an expired
		// token.
		if err := v.call(ctx, lookUpSelf, nil); err != nil {
			return nil, v.unavailable(ctx, err)
		}
	}
	if err := v.ensureKey(ctx, key, req.GetCreateKey()); err != nil {
		return nil, err
	}
	plaintext := base64.StdEncoding.EncodeToString(req.GetPlaintext())
	var encrypted struct {
		Data     struct{ Ciphertext string }
		Warnings []string
	}
	err = v.call(ctx, request{
		method: http.MethodPost,
		path:   key.path("encrypt"),
		body:   transitBody(req.GetContext(), "plaintext", plaintext),
		secret: plaintext,
	}, &encrypted)
	if err == nil && (encrypted.Data.Ciphertext == "" || strings.Contains(strings.Join(encrypted.Warnings, " "), "associated_data")) {
		err = errors.New("the server cannot encrypt with associated data: upgrade it")
	}
	if err != nil {
		return nil, v.keyError(ctx, key, err)
	}
	return &vaultv1.WrapKeyResponse{Ciphertext: []byte(encrypted.Data.Ciphertext)}, nil
}

// ensureKey checks that the key exists, since Transit's encrypt creates a missing key if the token
// is allowed to.
func (v *hashicorpVault) ensureKey(ctx context.Context, key transitKey, create bool) error {
	var read struct{ Data struct{ Type string } }
	err := v.call(ctx, request{method: http.MethodGet, path: key.path("keys")}, &read)
	switch {
	case isNotFound(err) && create:
		// This has no effect if another caller has just created the key.
		if err := v.call(ctx, request{method: http.MethodPost, path: key.path("keys"), body: map[string]string{"type": aeadKeyTypes[0]}}, nil); err != nil {
			return v.unavailable(ctx, err)
		}
	case err != nil:
		return v.keyError(ctx, key, err)
	case !slices.Contains(aeadKeyTypes, read.Data.Type):
		return status.Errorf(codes.InvalidArgument, "%s is not a Transit key of a type that can wrap data keys: use one of %s", key.path("keys"), strings.Join(aeadKeyTypes, ", "))
	}
	return nil
}

func (v *hashicorpVault) UnwrapKey(ctx context.Context, req *vaultv1.UnwrapKeyRequest) (*vaultv1.UnwrapKeyResponse, error) {
	key, err := v.transitKey(req.GetKeyName())
	if err != nil {
		return nil, err
	}
	// Twice the size leaves room for base64, the nonce, the tag and the version.
	if len(req.GetCiphertext()) > 2*vault.MaxDataKeySize {
		return nil, damaged(key)
	}
	var decrypted struct{ Data struct{ Plaintext []byte } }
	err = v.call(ctx, request{
		method: http.MethodPost,
		path:   key.path("decrypt"),
		body:   transitBody(req.GetContext(), "ciphertext", string(req.GetCiphertext())),
	}, &decrypted)
	if err == nil && len(decrypted.Data.Plaintext) == 0 {
		err = errors.New("the answer has no plaintext: check transit_mount")
	}
	if err != nil {
		return nil, v.keyError(ctx, key, err)
	}
	return &vaultv1.UnwrapKeyResponse{Plaintext: decrypted.Data.Plaintext}, nil
}

func (v *hashicorpVault) DeleteKey(ctx context.Context, req *vaultv1.DeleteKeyRequest) (*vaultv1.DeleteKeyResponse, error) {
	// This refuses the path of a key on another mount, which Coppice did not create.
	if err := vault.CheckKeyName(req.GetKeyName()); err != nil {
		return nil, err
	}
	key, err := v.transitKey(req.GetKeyName())
	if err != nil {
		return nil, err
	}
	if err = v.call(ctx, request{method: http.MethodGet, path: key.path("keys")}, nil); isNotFound(err) {
		return &vaultv1.DeleteKeyResponse{}, nil
	}
	if err == nil {
		err = v.call(ctx, request{method: http.MethodPost, path: key.path("keys") + "/config", body: map[string]bool{"deletion_allowed": true}}, nil)
	}
	if err == nil {
		err = v.call(ctx, request{method: http.MethodDelete, path: key.path("keys")}, nil)
	}
	if respErr, ok := errors.AsType[*responseError](err); ok && respErr.validToken {
		return nil, status.Errorf(codes.PermissionDenied, "the token's policy does not let it delete %s", key.path("keys"))
	} else if err != nil {
		return nil, v.unavailable(ctx, err)
	}
	return &vaultv1.DeleteKeyResponse{}, nil
}

// transitBody returns the body of a Transit request. The associated data is a stored format.
func transitBody(pairs map[string]string, field, text string) map[string]any {
	values := url.Values{}
	for name, value := range pairs {
		values.Set(name, value)
	}
	binding := []byte("coppice1?" + values.Encode())
	// A derived key needs a context, and any other ignores it.
	return map[string]any{field: text, "associated_data": binding, "context": binding}
}

// keyError reports a key as revoked only if Vault says so. Transit's errors have no codes, so an
// unknown message counts as an outage.
func (v *hashicorpVault) keyError(ctx context.Context, key transitKey, err error) error {
	respErr, ok := errors.AsType[*responseError](err)
	switch {
	case !ok:
	case respErr.validToken:
		return revoked(key, vaultv1.Cause_CAUSE_DENIED, "is denied to Coppice's token: allow it again in the token's policy")
	case isNotFound(err):
		return revoked(key, vaultv1.Cause_CAUSE_ABSENT, "does not exist: create it, or restore it from a backup")
	case respErr.status != http.StatusBadRequest:
	case respErr.contains("encryption key not found"):
		return revoked(key, vaultv1.Cause_CAUSE_ABSENT, "does not exist: restore it from a backup")
	case respErr.contains("soft-deleted"):
		return revoked(key, vaultv1.Cause_CAUSE_DISABLED, "is soft-deleted: restore it")
	case respErr.contains("too old"):
		return revoked(key, vaultv1.Cause_CAUSE_RETIRED, "no longer allows the version that wrapped this data key: lower its min_decryption_version")
	case respErr.contains("invalid ciphertext", "missing ciphertext", "message authentication failed"):
		return damaged(key)
	}
	return v.unavailable(ctx, err)
}

func revoked(key transitKey, cause vaultv1.Cause, reason string) error {
	return vault.Because(cause, status.Errorf(codes.FailedPrecondition, "the key %s %s", key.path("keys"), reason))
}

func damaged(key transitKey) error {
	return status.Errorf(codes.DataLoss, "the wrapped key is damaged, or was not wrapped under %s for this purpose", key.path("keys"))
}
