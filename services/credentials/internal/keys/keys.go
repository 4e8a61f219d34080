// Package keys wraps data keys under their owner's key in the vault.
package keys

import (
	"bytes"
	"context"
	"regexp"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/ownkey"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
	"github.com/coppice/coppice/services/credentials/internal/ownkeys"
	"github.com/coppice/coppice/services/credentials/internal/vaults"
)

// The formats of a key that the deployment's vault has wrapped, and an own key.
const vaultFormat, ownFormat = 1, 2

var organisationPattern = regexp.MustCompile(`^[\w-]{1,128}$`)

// Server implements KeyService.
type Server struct {
	credentialsv1.UnimplementedKeyServiceServer
	vaults *vaults.Pair
	own    *ownkeys.Keeper
}

// NewServer returns a server that wraps with an owner's own key or else the present
// vault, and unwraps with the previous ones too.
func NewServer(pair *vaults.Pair, own *ownkeys.Keeper) *Server {
	return &Server{vaults: pair, own: own}
}

// WrapKey implements KeyService.
func (s *Server) WrapKey(ctx context.Context, req *credentialsv1.WrapKeyRequest) (*credentialsv1.WrapKeyResponse, error) {
	owner, err := ownerName(req.GetOrganisation())
	if err != nil {
		return nil, err
	}
	standing, err := s.standing(ctx, req.GetOrganisation())
	if err != nil {
		return nil, err
	}
	var wrapped *storedv1.WrappedKey
	if standing.GetPresent() != nil {
		if wrapped, err = s.own.Wrap(ctx, standing, req.GetKey()); err != nil {
			return nil, err
		}
		wrapped.Version = ownFormat
	} else {
		response, err := s.vaults.Present.WrapKey(ctx, &vaultv1.WrapKeyRequest{KeyName: owner, CreateKey: true, Plaintext: req.GetKey(), Context: boundTo(owner)})
		if err != nil {
			return nil, err
		}
		wrapped = &storedv1.WrappedKey{Version: vaultFormat, Vault: s.vaults.Present.Name, KeyName: owner, Ciphertext: response.GetCiphertext()}
	}
	encoded, err := proto.Marshal(wrapped)
	return &credentialsv1.WrapKeyResponse{WrappedKey: encoded}, err
}

// standing is empty for the operator, and fails for an organisation that has revoked its key.
func (s *Server) standing(ctx context.Context, organisation string) (ownkey.Record, error) {
	if organisation == "" {
		return ownkey.Record{}, nil
	}
	return s.own.Usable(ctx, organisation)
}

// UnwrapKey implements KeyService.
func (s *Server) UnwrapKey(ctx context.Context, req *credentialsv1.UnwrapKeyRequest) (*credentialsv1.UnwrapKeyResponse, error) {
	key, _, err := s.unwrap(ctx, req.GetOrganisation(), req.GetWrappedKey())
	return &credentialsv1.UnwrapKeyResponse{Key: key}, err
}

// RewrapKey implements KeyService.
func (s *Server) RewrapKey(ctx context.Context, req *credentialsv1.RewrapKeyRequest) (*credentialsv1.RewrapKeyResponse, error) {
	// An own key that is revoked or away must not hold up a change of the deployment's vault.
	if given := new(storedv1.WrappedKey); proto.Unmarshal(req.GetWrappedKey(), given) == nil && given.GetRootId() != "" {
		if r, err := s.own.Read(ctx, req.GetOrganisation()); err != nil || r.GetPresent().GetId() == given.GetRootId() {
			return &credentialsv1.RewrapKeyResponse{WrappedKey: req.GetWrappedKey()}, err
		}
	}
	key, byPresent, err := s.unwrap(ctx, req.GetOrganisation(), req.GetWrappedKey())
	if err != nil || byPresent {
		return &credentialsv1.RewrapKeyResponse{WrappedKey: req.GetWrappedKey()}, err
	}
	wrapped, err := s.WrapKey(ctx, &credentialsv1.WrapKeyRequest{Organisation: req.GetOrganisation(), Key: key})
	if err != nil {
		return nil, err
	}
	// The result will replace the only copy, and a vault may allow wrapping alone.
	again, _, err := s.unwrap(ctx, req.GetOrganisation(), wrapped.GetWrappedKey())
	if err != nil {
		return nil, err
	}
	if !bytes.Equal(again, key) {
		return nil, status.Errorf(codes.DataLoss, "the vault %s did not unwrap what it had wrapped", s.vaults.Present.Name)
	}
	return &credentialsv1.RewrapKeyResponse{WrappedKey: wrapped.GetWrappedKey()}, nil
}

func (s *Server) unwrap(ctx context.Context, organisation string, encoded []byte) (key []byte, byPresent bool, err error) {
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
	standing, err := s.standing(ctx, organisation)
	if err != nil {
		return nil, false, err
	}
	if wrapped.GetRootId() != "" {
		key, err := s.own.Unwrap(ctx, standing, &wrapped)
		return key, wrapped.GetRootId() == standing.GetPresent().GetId(), err
	}
	// Both vaults may have the same plugin, and then only trying tells them apart.
	var failure error
	for i, vault := range s.vaults.All() {
		if vault.Name != wrapped.GetVault() {
			continue
		}
		response, err := vault.UnwrapKey(ctx, &vaultv1.UnwrapKeyRequest{KeyName: wrapped.GetKeyName(), Ciphertext: wrapped.GetCiphertext(), Context: boundTo(owner)})
		if err == nil {
			return response.GetPlaintext(), i == 0 && standing.GetPresent() == nil, nil
		}
		// One that could not be asked may be the one that has the key.
		if status.Code(failure) != codes.Unavailable {
			failure = err
		}
	}
	if failure == nil {
		// Nobody revoked the key, so this must not look as if they had.
		failure = status.Errorf(codes.Unavailable, "the key of %s is in the vault %q, but credentials.vault.name is %q: "+
			"name the old one in credentials.previous_vault and run `coppice vault migrate`", owner, wrapped.GetVault(), s.vaults.Present.Name)
	}
	return nil, false, failure
}

// CheckOrganisation refuses a name that cannot be part of a key in Redis or the vault.
func CheckOrganisation(organisation string) error {
	if !organisationPattern.MatchString(organisation) {
		return status.Errorf(codes.InvalidArgument, "%.140q is not an organisation: use up to 128 letters, digits, '-' and '_'", organisation)
	}
	return nil
}

func ownerName(organisation string) (string, error) {
	if organisation == "" {
		return "operator", nil
	}
	return "org-" + organisation, CheckOrganisation(organisation)
}

// boundTo keeps one owner's data key from being unwrapped for another.
func boundTo(owner string) map[string]string {
	return map[string]string{"coppice-owner": owner}
}
