package bucket

import (
	"context"
	"fmt"
	"iter"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/retry"
	"github.com/coppice/coppice/internal/telemetry"
	"github.com/coppice/coppice/plugins/storage"
	storagev1 "github.com/coppice/coppice/proto/coppice/storage/v1"
)

var (
	moved                = telemetry.NewCounter("storage_bytes_total", "Bytes of snapshots and records moved to and from storage.", "direction")
	uploaded, downloaded = moved.WithLabelValues("upload"), moved.WithLabelValues("download")
)

// plugin is the Backend of one storage plugin.
type plugin struct{ client storage.Client }

func (p plugin) Put(ctx context.Context, key string, data []byte) (string, error) {
	return p.put(ctx, &storagev1.PutHeader{Key: key}, data)
}

func (p plugin) Swap(ctx context.Context, key, version string, data []byte) (string, error) {
	header := &storagev1.PutHeader{Key: key, Condition: &storagev1.PutHeader_IfVersion{IfVersion: version}}
	if version == "" {
		header.Condition = &storagev1.PutHeader_IfAbsent{IfAbsent: true}
	}
	return p.put(ctx, header, data)
}

func (p plugin) put(ctx context.Context, header *storagev1.PutHeader, data []byte) (version string, err error) {
	header.Size = uint64(len(data))
	err = call(ctx, header.GetKey(), func(ctx context.Context) (err error) {
		version, err = p.client.Write(ctx, header, data)
		return err
	})
	if err == nil {
		uploaded.Add(float64(len(data)))
	}
	return version, err
}

func (p plugin) Read(ctx context.Context, request *storagev1.GetRequest, buffer []byte) (data []byte, version string, err error) {
	err = call(ctx, request.GetKey(), func(ctx context.Context) (err error) {
		var object *Object
		data, object, err = p.client.Read(ctx, request, buffer)
		version = object.GetVersion()
		return err
	})
	if err == nil {
		downloaded.Add(float64(len(data) - len(buffer)))
	}
	return data, version, err
}

func (p plugin) Version(ctx context.Context, key string) (version string, err error) {
	err = call(ctx, key, func(ctx context.Context) error {
		response, err := p.client.Stat(ctx, &storagev1.StatRequest{Key: key})
		version = response.GetObject().GetVersion()
		return err
	})
	return version, err
}

func (p plugin) List(ctx context.Context, prefix string) iter.Seq2[*Object, error] {
	return func(yield func(*Object, error) bool) {
		request := &storagev1.ListRequest{Prefix: prefix}
		for {
			var page *storagev1.ListResponse
			if err := call(ctx, prefix, func(ctx context.Context) (err error) {
				page, err = p.client.List(ctx, request)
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

func (p plugin) Delete(ctx context.Context, keys ...string) error {
	for batch := range slices.Chunk(keys, storage.MaxBatch) {
		if err := call(ctx, batch[0], func(ctx context.Context) error {
			_, err := p.client.Delete(ctx, &storagev1.DeleteRequest{Keys: batch})
			return err
		}); err != nil {
			return err
		}
	}
	return nil
}

func call(ctx context.Context, key string, request func(context.Context) error) error {
	err := retry.Transient(ctx, request)
	switch status.Code(err) {
	case codes.NotFound:
		return fmt.Errorf("%s: %w", key, ErrAbsent)
	case codes.FailedPrecondition:
		return fmt.Errorf("%s: %w", key, ErrConflict)
	default:
		return err
	}
}
