// Package keys wraps data keys under their owner's key in the vault.
package keys

import (
	"context"
	"regexp"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
)

const formatVersion = 1

var organisationPattern = regexp.MustCompile(`^[\w-]{1,128}$`)

// Server implements KeyService.
type Server struct {
	credentialsv1.UnimplementedKeyServiceServer
	vaultName string
	vault     vaultv1.VaultServiceClient
}

// NewServer returns a server that uses the vault plugin of that name.
func NewServer(vaultName string, vault vaultv1.VaultServiceClient) *Server {
	return &Server{vaultName: vaultName, vault: vault}
}

// WrapKey implements KeyService.
func (s *Server) WrapKey(ctx context.Context, req *credentialsv1.WrapKeyRequest) (*credentialsv1.WrapKeyResponse, error) {
	owner, err := ownerName(req.GetOrganisation())
	if err != nil {
		return nil, err
	}
	wrapped, err := s.vault.WrapKey(ctx, &vaultv1.WrapKeyRequest{KeyName: owner, CreateKey: true, Plaintext: req.GetKey(), Context: boundTo(owner)})
	if err != nil {
		return nil, err
	}
	encoded, err := proto.Marshal(&storedv1.WrappedKey{Version: formatVersion, Vault: s.vaultName, KeyName: owner, Ciphertext: wrapped.GetCiphertext()})
	return &credentialsv1.WrapKeyResponse{WrappedKey: encoded}, err
}

// UnwrapKey implements KeyService.
func (s *Server) UnwrapKey(ctx context.Context, req *credentialsv1.UnwrapKeyRequest) (*credentialsv1.UnwrapKeyResponse, error) {
	owner, err := ownerName(req.GetOrganisation())
	if err != nil {
		return nil, err
	}
	var wrapped storedv1.WrappedKey
	if err := proto.Unmarshal(req.GetWrappedKey(), &wrapped); err != nil || wrapped.GetVersion() == 0 {
		return nil, status.Errorf(codes.DataLoss, "the wrapped key of %s is damaged: restore it from a backup", owner)
	}
	if wrapped.GetVersion() > formatVersion {
		return nil, status.Errorf(codes.Unimplemented, "the wrapped key of %s has format %d: upgrade Coppice", owner, wrapped.GetVersion())
	}
	if wrapped.GetVault() != s.vaultName {
		// Nobody revoked the key, so this must not look as if they had.
		return nil, status.Errorf(codes.Unavailable, "the key of %s is in the vault %q, but credentials.vault.name is %q: set it back", owner, wrapped.GetVault(), s.vaultName)
	}
	key, err := s.vault.UnwrapKey(ctx, &vaultv1.UnwrapKeyRequest{KeyName: wrapped.GetKeyName(), Ciphertext: wrapped.GetCiphertext(), Context: boundTo(owner)})
	return &credentialsv1.UnwrapKeyResponse{Key: key.GetPlaintext()}, err
}

func ownerName(organisation string) (string, error) {
	if organisation == "" {
		return "operator", nil
	}
	if !organisationPattern.MatchString(organisation) {
		return "", status.Errorf(codes.InvalidArgument, "%.140q is not an organisation: use up to 128 letters, digits, '-' and '_'", organisation)
	}
	return "org-" + organisation, nil
}

// boundTo keeps one owner's data key from being unwrapped for another.
func boundTo(owner string) map[string]string {
	return map[string]string{"coppice-owner": owner}
}
