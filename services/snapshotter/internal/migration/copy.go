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

// copiesAtOnce, at up to a pack each, leaves the memory to suspends.
const copiesAtOnce = 3

// parts is in an order that leaves no manifest in the present bucket without its packs.
var parts = []string{bucket.Ownership, bucket.Keys, bucket.Packs, bucket.Images, bucket.Sessions, bucket.Claims, bucket.Audit}

// Tally counts the previous bucket's objects.
type Tally struct {
	Total, Moved atomic.Uint32
	MovedBytes   atomic.Uint64
}

// Migrate copies what the present bucket lacks.
func (b *Buckets) Migrate(ctx context.Context, tally *Tally) error {
	if err := b.Check(ctx); err != nil {
		return err
	}
	incomplete, err := b.incomplete(ctx)
	if err != nil {
		return err
	}
	for _, part := range parts {
		copies, ctx := errgroup.WithContext(ctx)
		copies.SetLimit(copiesAtOnce)
		for found, err := range b.both(ctx, part) {
			if err != nil {
				copies.Go(func() error { return err })
			} else if found.previous != nil {
				tally.Total.Add(1)
				// A run that was cut off may have left a pack that it had not read back.
				if found.present == nil || (part == bucket.Packs && incomplete) {
					copies.Go(func() error { return b.copy(ctx, found, tally) })
				}
			}
		}
		if err := copies.Wait(); err != nil {
			return err
		}
	}
	return b.Present.Delete(ctx, bucket.Incomplete)
}

func (b *Buckets) copy(ctx context.Context, found pair, tally *Tally) error {
	key := found.previous.GetKey()
	data, _, err := b.Previous.Read(ctx, &storagev1.GetRequest{Key: key}, make([]byte, 0, found.previous.GetSize()))
	if err == nil && found.present.GetSize() == uint64(len(data)) && found.present != nil && matches(ctx, b.Present, key, data) == nil {
		return nil
	}
	if err == nil {
		err = matches(ctx, b.Previous, key, data)
	}
	if errors.Is(err, bucket.ErrAbsent) {
		return nil
	} else if err != nil {
		return err
	}

	// What is there counts as copied, so a copy is seen through to its check.
	ctx = context.WithoutCancel(ctx)
	version, err := b.Present.Swap(ctx, key, found.present.GetVersion(), data)
	if errors.Is(err, bucket.ErrConflict) && !strings.HasPrefix(key, bucket.Packs) {
		return nil // Only packs never change, so this may well be newer.
	} else if err != nil && !errors.Is(err, bucket.ErrConflict) {
		return err
	}
	if err := matches(ctx, b.Present, key, data); err != nil && !errors.Is(err, bucket.ErrAbsent) {
		if now, statErr := b.Present.Version(ctx, key); statErr != nil {
			return statErr
		} else if version == "" || now == version {
			return cmp.Or(b.Present.Delete(ctx, key), err)
		}
	}
	if _, err := b.Previous.Version(ctx, key); errors.Is(err, bucket.ErrAbsent) {
		return b.Present.Delete(ctx, key) // It was deleted meanwhile.
	}
	tally.Moved.Add(1)
	tally.MovedBytes.Add(uint64(len(data)))
	return nil
}

// matches reads an object again, a part at a time.
func matches(ctx context.Context, objects *bucket.Bucket, key string, data []byte) error {
	const partSize = 4 << 20
	var offset uint32
	for wanted := range slices.Chunk(data, partSize) {
		got, err := objects.GetRange(ctx, key, offset, partSize, nil)
		if err != nil {
			return err
		}
		if offset += partSize; !bytes.Equal(got, wanted) {
			return status.Errorf(codes.DataLoss, "%s did not read back the same, and was not moved: run the migration again", key)
		}
	}
	return nil
}
