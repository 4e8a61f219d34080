// Package migration moves what one bucket holds to another while both are in use.
// docs/storage.md gives the procedure.
package migration

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"sync/atomic"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
)

// Buckets is the configured storage.
type Buckets struct {
	Present *bucket.Bucket
	// Previous is nil unless the storage is being changed.
	Previous *bucket.Bucket

	checked atomic.Bool
}

// InUse is the bucket for all other packages.
func (b *Buckets) InUse() *bucket.Bucket {
	if b.Previous == nil {
		return b.Present
	}
	return &bucket.Bucket{Backend: overlay{b}}
}

// ID names the present bucket, alike for all that share it.
func (b *Buckets) ID(ctx context.Context) (string, error) { return identify(ctx, b.Present) }

func identify(ctx context.Context, objects *bucket.Bucket) (string, error) {
	for {
		var identity storedv1.Identity
		object, _, err := seal.Get(ctx, objects, bucket.Identity)
		if err == nil {
			err = seal.Decode(bucket.Identity, object, &identity)
		}
		if !errors.Is(err, bucket.ErrAbsent) {
			return identity.GetId(), err
		}
		if object, err = seal.Encode(bucket.Identity, &storedv1.Identity{Id: rand.Text()}); err == nil {
			_, err = objects.Swap(ctx, bucket.Identity, "", object)
		}
		if err != nil && !errors.Is(err, bucket.ErrConflict) {
			return "", err
		}
	}
}

// Check refuses settings under which writing would lose data, and must precede any write.
func (b *Buckets) Check(ctx context.Context) (err error) {
	if b.checked.Load() {
		return nil
	}
	if b.Previous != nil {
		err = b.markMoving(ctx)
	} else if incomplete, statErr := b.incomplete(ctx); incomplete {
		err = status.Error(codes.InvalidArgument, "the storage is being changed, and lacks some of the old one: name that in snapshotter.previous_storage again, and run `coppice storage migrate`")
	} else {
		err = statErr
	}
	b.checked.Store(err == nil)
	return err
}

func (b *Buckets) incomplete(ctx context.Context) (bool, error) {
	_, err := b.Present.Version(ctx, bucket.Incomplete)
	if errors.Is(err, bucket.ErrAbsent) {
		return false, nil
	}
	return err == nil, err
}

// markMoving marks both buckets, once. That stops the collectors of hosts that know only
// the previous one, and would not see which of its packs the present one needs.
func (b *Buckets) markMoving(ctx context.Context) error {
	present, err := b.ID(ctx)
	if err != nil {
		return err
	}
	mark, err := seal.Encode(bucket.Successor, &storedv1.Identity{Id: present})
	if err != nil {
		return err
	}
	if old, _, err := b.Previous.Get(ctx, bucket.Successor); bytes.Equal(old, mark) || (err != nil && !errors.Is(err, bucket.ErrAbsent)) {
		return err
	}
	if previous, err := identify(ctx, b.Previous); err != nil {
		return err
	} else if previous == present {
		return status.Error(codes.InvalidArgument, "snapshotter.previous_storage and snapshotter.storage are one bucket, or copies of one: remove the first setting")
	}
	// Its keys would hide those that the previous bucket's content is encrypted under.
	for _, err := range b.Present.List(ctx, bucket.Keys) {
		return cmp.Or(err, status.Error(codes.InvalidArgument, "snapshotter.storage has been used before, so nothing can be moved into it: name an empty bucket, prefix or directory"))
	}
	if _, err := b.Present.Put(ctx, bucket.Incomplete, nil); err != nil {
		return err
	}
	_, err = b.Previous.Put(ctx, bucket.Successor, mark)
	return err
}
