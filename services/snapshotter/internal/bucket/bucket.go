// Package bucket wraps the storage plugin with retries, and defines the keys of all stored
// objects.
package bucket

import (
	"context"
	"errors"
	"iter"
	"slices"
	"sync/atomic"

	"google.golang.org/grpc"

	"github.com/coppice/coppice/plugins/storage"
	storagev1 "github.com/coppice/coppice/proto/coppice/storage/v1"
)

// These errors have no gRPC code, because their meaning for a caller depends on the object.
var (
	ErrAbsent = errors.New("no such object")
	// ErrConflict may also come from the retry of a write that succeeded but whose reply was lost.
	ErrConflict = errors.New("the object was changed by another writer")
)

// Object describes what a key holds.
type Object = storagev1.Object

// Backend is an object store.
type Backend interface {
	// Swap is Put on condition that the object has that version, or for "" that it does not exist.
	Swap(ctx context.Context, key, version string, data []byte) (string, error)
	// Put writes an object and returns its version.
	Put(ctx context.Context, key string, data []byte) (string, error)
	// Read appends a range of an object to buffer, and returns its version.
	Read(ctx context.Context, request *storagev1.GetRequest, buffer []byte) ([]byte, string, error)
	// Version returns an object's version.
	Version(ctx context.Context, key string) (string, error)
	// List yields the objects whose keys begin with prefix, in order, and stops at the first
	// error.
	List(ctx context.Context, prefix string) iter.Seq2[*Object, error]
	// Delete removes objects, if they are there.
	Delete(ctx context.Context, keys ...string) error
}

// Bucket is a Backend that counts the bytes transferred.
type Bucket struct {
	Backend
	Uploaded, Downloaded atomic.Uint64
}

// New returns the bucket of the storage plugin behind conn.
func New(conn grpc.ClientConnInterface) *Bucket {
	return &Bucket{Backend: plugin{storage.NewClient(conn)}}
}

// Metered returns the same bucket with counts of its own.
func (b *Bucket) Metered() *Bucket {
	return &Bucket{Backend: b.Backend}
}

// Put implements Backend.
func (b *Bucket) Put(ctx context.Context, key string, data []byte) (string, error) {
	b.Uploaded.Add(uint64(len(data)))
	return b.Backend.Put(ctx, key, data)
}

// Swap implements Backend.
func (b *Bucket) Swap(ctx context.Context, key, version string, data []byte) (string, error) {
	b.Uploaded.Add(uint64(len(data)))
	return b.Backend.Swap(ctx, key, version, data)
}

// maxWholeSize bounds what Get reads. It fits the manifest of 20 TiB of data.
const maxWholeSize = 64 << 20

// Get reads an object and its version. It truncates an object that is larger than any that Coppice
// writes.
func (b *Bucket) Get(ctx context.Context, key string) ([]byte, string, error) {
	data, version, err := b.Read(ctx, &storagev1.GetRequest{Key: key, Length: maxWholeSize}, nil)
	b.Downloaded.Add(uint64(len(data)))
	return data, version, err
}

// GetRange reads length bytes, or fewer if the object ends. It reuses buffer, which may be nil.
func (b *Bucket) GetRange(ctx context.Context, key string, offset, length uint32, buffer []byte) ([]byte, error) {
	data, _, err := b.Read(ctx, &storagev1.GetRequest{Key: key, Offset: uint64(offset), Length: uint64(length)}, slices.Grow(buffer[:0], int(length)))
	b.Downloaded.Add(uint64(len(data)))
	return data, err
}
