// Package bucket is the storage plugin with retries, and the keys of what is in it.
package bucket

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/storage"
	storagev1 "github.com/coppice/coppice/proto/coppice/storage/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/retry"
)

// These carry no gRPC code, since what they mean to a caller depends on the object.
var (
	ErrAbsent = errors.New("no such object")
	// ErrConflict may also follow a write of one's own whose answer was lost.
	ErrConflict = errors.New("the object was changed by another writer")
)

// Object describes what a key holds.
type Object = storagev1.Object

// Bucket is object storage. It counts the bytes that pass.
type Bucket struct {
	client               storage.Client
	Uploaded, Downloaded atomic.Uint64
}

// New returns the bucket of the storage plugin behind conn.
func New(conn grpc.ClientConnInterface) *Bucket {
	return &Bucket{client: storage.NewClient(conn)}
}

// Metered returns the same bucket with counts of its own.
func (b *Bucket) Metered() *Bucket {
	return &Bucket{client: b.client}
}

// Put writes an object and returns its version.
func (b *Bucket) Put(ctx context.Context, key string, data []byte) (string, error) {
	return b.put(ctx, &storagev1.PutHeader{Key: key}, data)
}

// Swap is Put if the key holds that version, or for "" nothing.
func (b *Bucket) Swap(ctx context.Context, key, version string, data []byte) (string, error) {
	header := &storagev1.PutHeader{Key: key, Condition: &storagev1.PutHeader_IfVersion{IfVersion: version}}
	if version == "" {
		header.Condition = &storagev1.PutHeader_IfAbsent{IfAbsent: true}
	}
	return b.put(ctx, header, data)
}

func (b *Bucket) put(ctx context.Context, header *storagev1.PutHeader, data []byte) (version string, err error) {
	header.Size = uint64(len(data))
	err = call(ctx, header.GetKey(), func(ctx context.Context) (err error) {
		version, err = b.client.Write(ctx, header, data)
		return err
	})
	if err == nil {
		b.Uploaded.Add(header.GetSize())
	}
	return version, err
}

// maxWholeSize bounds what Get reads. It fits the manifest of 20 TiB of data.
const maxWholeSize = 64 << 20

// Get reads an object and its version. One too large to be ours is cut short.
func (b *Bucket) Get(ctx context.Context, key string) ([]byte, string, error) {
	return b.get(ctx, &storagev1.GetRequest{Key: key, Length: maxWholeSize}, nil)
}

// GetRange reads length bytes, or fewer where the object ends.
func (b *Bucket) GetRange(ctx context.Context, key string, offset, length uint32) ([]byte, error) {
	data, _, err := b.get(ctx, &storagev1.GetRequest{Key: key, Offset: uint64(offset), Length: uint64(length)}, make([]byte, 0, length))
	return data, err
}

func (b *Bucket) get(ctx context.Context, request *storagev1.GetRequest, buffer []byte) (data []byte, version string, err error) {
	err = call(ctx, request.GetKey(), func(ctx context.Context) (err error) {
		var object *Object
		data, object, err = b.client.Read(ctx, request, buffer)
		version = object.GetVersion()
		return err
	})
	b.Downloaded.Add(uint64(len(data)))
	return data, version, err
}

// Version returns an object's version.
func (b *Bucket) Version(ctx context.Context, key string) (version string, err error) {
	err = call(ctx, key, func(ctx context.Context) error {
		response, err := b.client.Stat(ctx, &storagev1.StatRequest{Key: key})
		version = response.GetObject().GetVersion()
		return err
	})
	return version, err
}

// List yields the objects whose keys begin with prefix, and ends at an error.
func (b *Bucket) List(ctx context.Context, prefix string) iter.Seq2[*Object, error] {
	return func(yield func(*Object, error) bool) {
		request := &storagev1.ListRequest{Prefix: prefix}
		for {
			var page *storagev1.ListResponse
			if err := call(ctx, prefix, func(ctx context.Context) (err error) {
				page, err = b.client.List(ctx, request)
				return err
			}); err != nil {
				yield(nil, err)
				return
			}
			for _, object := range page.GetObjects() {
				if !yield(object, nil) {
					return
				}
			}
			if request.PageToken = page.GetNextPageToken(); request.GetPageToken() == "" {
				return
			}
		}
	}
}

// Delete removes objects, if they are there.
func (b *Bucket) Delete(ctx context.Context, keys ...string) error {
	for batch := range slices.Chunk(keys, storage.MaxBatch) {
		if err := call(ctx, batch[0], func(ctx context.Context) error {
			_, err := b.client.Delete(ctx, &storagev1.DeleteRequest{Keys: batch})
			return err
		}); err != nil {
			return err
		}
	}
	return nil
}

func call(ctx context.Context, key string, request func(context.Context) error) error {
	err := retry.Do(ctx, request)
	switch status.Code(err) {
	case codes.NotFound:
		return fmt.Errorf("%s: %w", key, ErrAbsent)
	case codes.FailedPrecondition:
		return fmt.Errorf("%s: %w", key, ErrConflict)
	default:
		return err
	}
}
