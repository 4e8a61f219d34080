package migration

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	storagev1 "github.com/coppice/coppice/proto/coppice/storage/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
)

// copiesAtOnce is small because each copy holds a whole pack in memory.
const copiesAtOnce = 3

// copyOrder copies packs before manifests, so that the current bucket never has a manifest without
// its packs.
var copyOrder = []string{bucket.Ownership, bucket.Keys, bucket.Packs, bucket.Images, bucket.Sessions, bucket.Claims, bucket.Audit}

// Progress counts the previous bucket's objects, and those that were copied.
type Progress struct {
	Total, Moved atomic.Uint32
	MovedBytes   atomic.Uint64
}

// Migrate copies the objects that the current bucket lacks.
func (b *Buckets) Migrate(ctx context.Context, progress *Progress) error {
	if err := b.Check(ctx); err != nil {
		return err
	}
	incomplete, err := b.incomplete(ctx)
	if err != nil {
		return err
	}
	for _, prefix := range copyOrder {
		copies, ctx := errgroup.WithContext(ctx)
		copies.SetLimit(copiesAtOnce)
		for found, err := range b.listBoth(ctx, prefix) {
			if err != nil {
				copies.Go(func() error { return err })
			} else if found.previous != nil {
				progress.Total.Add(1)
				// An interrupted run may have left a pack that it had not verified.
				if found.current == nil || (prefix == bucket.Packs && incomplete) {
					copies.Go(func() error { return b.copy(ctx, found, progress) })
				}
			}
		}
		if err := copies.Wait(); err != nil {
			return err
		}
	}
	return b.Current.Delete(ctx, bucket.Incomplete)
}

func (b *Buckets) copy(ctx context.Context, found pair, progress *Progress) error {
	key := found.previous.GetKey()
	data, _, err := b.Previous.Read(ctx, &storagev1.GetRequest{Key: key}, make([]byte, 0, found.previous.GetSize()))
	if err == nil && found.current.GetSize() == uint64(len(data)) && found.current != nil && verify(ctx, b.Current, key, data) == nil {
		return nil
	}
	if err == nil {
		err = verify(ctx, b.Previous, key, data)
	}
	if errors.Is(err, bucket.ErrAbsent) {
		return nil
	} else if err != nil {
		return err
	}

	// An object that exists counts as copied, so a cancellation must not come between the write
	// and its verification.
	ctx = context.WithoutCancel(ctx)
	version, err := b.Current.Swap(ctx, key, found.current.GetVersion(), data)
	if errors.Is(err, bucket.ErrConflict) && !strings.HasPrefix(key, bucket.Packs) {
		return nil // Objects other than packs can change, so the existing one may be newer.
	} else if err != nil && !errors.Is(err, bucket.ErrConflict) {
		return err
	}
	if err := verify(ctx, b.Current, key, data); err != nil && !errors.Is(err, bucket.ErrAbsent) {
		if now, statErr := b.Current.Version(ctx, key); statErr != nil {
			return statErr
		} else if version == "" || now == version {
			return cmp.Or(b.Current.Delete(ctx, key), err)
		}
	}
	if _, err := b.Previous.Version(ctx, key); errors.Is(err, bucket.ErrAbsent) {
		return b.Current.Delete(ctx, key) // It was deleted meanwhile.
	}
	progress.Moved.Add(1)
	progress.MovedBytes.Add(uint64(len(data)))
	return nil
}

// verify reads an object again, in parts, and compares it with data.
func verify(ctx context.Context, objects *bucket.Bucket, key string, data []byte) error {
	const partSize = 4 << 20
	var offset uint32
	for wanted := range slices.Chunk(data, partSize) {
		got, err := objects.GetRange(ctx, key, offset, partSize, nil)
		if err != nil {
			return err
		}
		if offset += partSize; !bytes.Equal(got, wanted) {
			return status.Errorf(codes.DataLoss, "%s differed when it was read back, so it was not copied: run the migration again", key)
		}
	}
	return nil
}
