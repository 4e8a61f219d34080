// Package storage is the contract of storage plugins. The calls are described in
// proto/coppice/storage/v1, and package storagetest checks a plugin.
package storage

import (
	"context"
	"regexp"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins"
	storagev1 "github.com/coppice/coppice/proto/coppice/storage/v1"
)

// The contract's limits.
const (
	MaxKeyLength  = 900
	MaxObjectSize = 4 << 30
	// MaxBatch is the most objects in a page of List, or in a Delete.
	MaxBatch = 1000
	// PieceSize is a good amount of data for one message of a stream.
	PieceSize = 512 << 10
)

// Contract names this kind of plugin and its version.
var Contract = plugins.Contract{Kind: "storage", Version: 1}

// Setup is the configuration that a plugin gets at each start.
type Setup = plugins.Setup

// Step records a part of a call in the host's trace, from now until end is called.
func Step(ctx context.Context, name string) (end func()) { return plugins.Step(ctx, name) }

// Store is a storage plugin.
type Store interface {
	plugins.Configurable
	storagev1.StorageServiceServer
}

// Serve is a plugin's main function.
func Serve(store Store) {
	Contract.Serve(store, func(server *grpc.Server) {
		storagev1.RegisterStorageServiceServer(server, store)
	})
}

var keyPattern = regexp.MustCompile(`^[\w-][\w.-]{0,199}(/[\w-][\w.-]{0,199})*$`)

// CheckKey returns the contract's error if key is not a valid key.
func CheckKey(key string) error {
	if len(key) > MaxKeyLength || !keyPattern.MatchString(key) {
		return status.Errorf(codes.InvalidArgument,
			"%.100q is not a key: use up to %d bytes of slash-separated words of letters, digits, '.', '-' and '_'", key, MaxKeyLength)
	}
	return nil
}
