// Package keys wraps data keys under their owner's key in the vault.
package keys

import (
	"bytes"
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/database"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
	"github.com/coppice/coppice/services/credentials/internal/ownkeys"
	"github.com/coppice/coppice/services/credentials/internal/vaults"
)

// These are the formats of a data key that is wrapped by the deployment's vault, and by an own key.
const vaultFormat, ownFormat = 1, 2

// Wrapper implements the calls of KeyService that wrap and unwrap.
type Wrapper struct {
	credentialsv1.UnimplementedKeyServiceServer
	vaults *vaults.Pair
	own    *ownkeys.Manager
}

// NewWrapper returns a wrapper that uses an organisation's own key if it has one, and otherwise the
// current vault. It can also unwrap with the previous key or vault.
func NewWrapper(pair *vaults.Pair, own *ownkeys.Manager) *Wrapper {
	return &Wrapper{vaults: pair, own: own}
}

// WrapKey implements KeyService.
func (w *Wrapper) WrapKey(ctx context.Context, req *credentialsv1.WrapKeyRequest) (*credentialsv1.WrapKeyResponse, error) {
	owner, err := ownerName(req.GetOrganisation())
	if err != nil {
		return nil, err
	}
	record, err := w.ownKeyRecord(ctx, req.GetOrganisation())
	if err != nil {
		return nil, err
	}
	var wrapped *storedv1.WrappedKey
	if record.GetCurrent() != nil {
		if wrapped, err = w.own.Wrap(ctx, record, req.GetKey()); err != nil {
			return nil, err
		}
		wrapped.Version = ownFormat
	} else {
		response, err := w.vaults.Current.WrapKey(ctx, &vaultv1.WrapKeyRequest{KeyName: owner, CreateKey: true, Plaintext: req.GetKey(), Context: encryptionContext(owner)})
		if err != nil {
			return nil, err
		}
		wrapped = &storedv1.WrappedKey{Version: vaultFormat, Vault: w.vaults.Current.Name, KeyName: owner, Ciphertext: response.GetCiphertext()}
	}
	encoded, err := proto.Marshal(wrapped)
	return &credentialsv1.WrapKeyResponse{WrappedKey: encoded}, err
}

// ownKeyRecord returns an empty record for the operator, and fails once an organisation's revoked key is
// forgotten.
func (w *Wrapper) ownKeyRecord(ctx context.Context, organisation string) (ownkeys.Record, error) {
	if organisation == "" {
		return ownkeys.Record{}, nil
	}
	return w.own.ReadUsable(ctx, organisation)
}

// UnwrapKey implements KeyService.
func (w *Wrapper) UnwrapKey(ctx context.Context, req *credentialsv1.UnwrapKeyRequest) (*credentialsv1.UnwrapKeyResponse, error) {
	key, _, err := w.unwrap(ctx, req.GetOrganisation(), req.GetWrappedKey())
	return &credentialsv1.UnwrapKeyResponse{Key: key}, err
}

// RewrapKey implements KeyService.
func (w *Wrapper) RewrapKey(ctx context.Context, req *credentialsv1.RewrapKeyRequest) (*credentialsv1.RewrapKeyResponse, error) {
	// Do not use the own key here: if it is revoked or unreachable, that must not block a change of the
	// deployment's vault.
	if given := new(storedv1.WrappedKey); proto.Unmarshal(req.GetWrappedKey(), given) == nil && given.GetRootId() != "" {
		if r, err := w.own.Read(ctx, req.GetOrganisation()); err != nil || r.GetCurrent().GetId() == given.GetRootId() {
			return &credentialsv1.RewrapKeyResponse{WrappedKey: req.GetWrappedKey()}, err
		}
	}
	key, byCurrent, err := w.unwrap(ctx, req.GetOrganisation(), req.GetWrappedKey())
	if err != nil || byCurrent {
		return &credentialsv1.RewrapKeyResponse{WrappedKey: req.GetWrappedKey()}, err
	}
	wrapped, err := w.WrapKey(ctx, &credentialsv1.WrapKeyRequest{Organisation: req.GetOrganisation(), Key: key})
	if err != nil {
		return nil, err
	}
	// Check the result, because it will replace the only copy, and a vault's policy may allow wrapping but
	// not unwrapping.
	again, _, err := w.unwrap(ctx, req.GetOrganisation(), wrapped.GetWrappedKey())
	if err != nil {
		return nil, err
	}
	if !bytes.Equal(again, key) {
		return nil, status.Errorf(codes.DataLoss, "the vault %s did not unwrap what it had wrapped", w.vaults.Current.Name)
	}
	return &credentialsv1.RewrapKeyResponse{WrappedKey: wrapped.GetWrappedKey()}, nil
}

func (w *Wrapper) unwrap(ctx context.Context, organisation string, encoded []byte) (key []byte, byCurrent bool, err error) {
	owner, err := ownerName(organisation)
	if err != nil {
		return nil, false, err
	}
	var wrapped storedv1.WrappedKey
	if err := proto.Unmarshal(encoded, &wrapped); err != nil || wrapped.GetVersion() == 0 {
		return nil, false, status.Errorf(codes.DataLoss, "the wrapped key of %s is damaged: restore it from a backup", owner)
	}
	if wrapped.GetVersion() > ownFormat {
		return nil, false, status.Errorf(codes.Unimplemented, "the wrapped key of %s has format %d: upgrade Coppice", owner, wrapped.GetVersion())
	}
	record, err := w.ownKeyRecord(ctx, organisation)
	if err != nil {
		return nil, false, err
	}
	if wrapped.GetRootId() != "" {
		key, err := w.own.Unwrap(ctx, record, &wrapped)
		return key, wrapped.GetRootId() == record.GetCurrent().GetId(), err
	}
	// Both vaults may use the same plugin, so try each.
	var failure error
	for i, vault := range w.vaults.All() {
		if vault.Name != wrapped.GetVault() {
			continue
		}
		response, err := vault.UnwrapKey(ctx, &vaultv1.UnwrapKeyRequest{KeyName: wrapped.GetKeyName(), Ciphertext: wrapped.GetCiphertext(), Context: encryptionContext(owner)})
		if err == nil {
			return response.GetPlaintext(), i == 0 && record.GetCurrent() == nil, nil
		}
		// Prefer an Unavailable error, because the unreachable vault may be the one that has the key.
		if status.Code(failure) != codes.Unavailable {
			failure = err
		}
	}
	if failure == nil {
		// This is not FailedPrecondition, which callers would take for a revocation.
		failure = status.Errorf(codes.Unavailable, "the key of %s is in the vault %q, but credentials.vault.name is %q: "+
			"name the old one in credentials.previous_vault and run `coppice vault migrate`", owner, wrapped.GetVault(), w.vaults.Current.Name)
	}
	return nil, false, failure
}

func ownerName(organisation string) (string, error) {
	if organisation == "" {
		return "operator", nil
	}
	return "org-" + organisation, database.CheckOrganisation(organisation)
}

// encryptionContext keeps one owner's data key from being unwrapped for another.
func encryptionContext(owner string) map[string]string {
	return map[string]string{"coppice-owner": owner}
}
