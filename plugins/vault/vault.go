// Package vault is the contract of vault plugins. The calls are described in
// proto/coppice/vault/v1, and package vaulttest checks a plugin.
package vault

import (
	"context"
	"regexp"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
)

// The contract's limits.
const (
	MaxNameLength  = 200
	MaxSecretSize  = 64 << 10
	MaxDataKeySize = 4096
	MaxPageSize    = 1000
)

// Contract names this kind of plugin and its version.
var Contract = plugins.Contract{Kind: "vault", Version: 1}

// Setup is the configuration that a plugin gets at each start.
type Setup = plugins.Setup

// Step records a part of a call in the host's trace, from now until end is called.
func Step(ctx context.Context, name string) (end func()) { return plugins.Step(ctx, name) }

// Vault is a vault plugin.
type Vault interface {
	plugins.Configurable
	vaultv1.VaultServiceServer
}

// Serve is a plugin's main function.
func Serve(vault Vault) {
	Contract.Serve(vault, func(server *grpc.Server) {
		vaultv1.RegisterVaultServiceServer(server, vault)
	})
}

var (
	secretName = regexp.MustCompile(`^[\w-]+(/[\w-]+)*$`)
	keyName    = regexp.MustCompile(`^[\w-]+$`)
)

// CheckSecretName returns the contract's error if name is not a valid secret name.
func CheckSecretName(name string) error {
	if len(name) > MaxNameLength || !secretName.MatchString(name) {
		return status.Errorf(codes.InvalidArgument,
			"%.100q is not a secret's name: use up to %d bytes of slash-separated words of letters, digits, '-' and '_'", name, MaxNameLength)
	}
	return nil
}

// CheckKeyName returns the contract's error if name is not a key name that every vault accepts.
func CheckKeyName(name string) error {
	if len(name) > MaxNameLength || !keyName.MatchString(name) {
		return status.Errorf(codes.InvalidArgument, "%.100q is not a key's name: use up to %d letters, digits, '-' and '_'", name, MaxNameLength)
	}
	return nil
}

// CheckSize returns the contract's error for a value that is empty or over limit.
func CheckSize(value []byte, limit int) error {
	if len(value) == 0 || len(value) > limit {
		return status.Errorf(codes.InvalidArgument, "the value has %d bytes, and must have from 1 to %d", len(value), limit)
	}
	return nil
}
