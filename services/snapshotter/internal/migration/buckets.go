// Package migration copies one bucket to another while both are in use. docs/storage.md gives the
// procedure.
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
	Current *bucket.Bucket
	// Previous is nil except during a migration.
	Previous *bucket.Bucket

	checked atomic.Bool
}

// InUse returns the bucket that other packages use. During a migration it combines both.
func (b *Buckets) InUse() *bucket.Bucket {
	if b.Previous == nil {
		return b.Current
	}
	return &bucket.Bucket{Backend: overlay{b}}
}

// ID returns the id of the current bucket, which is the same on every host that uses it.
func (b *Buckets) ID(ctx context.Context) (string, error) { return bucketID(ctx, b.Current) }

func bucketID(ctx context.Context, objects *bucket.Bucket) (string, error) {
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

// Check returns an error for settings under which a write would lose data. Call it before any
// write.
func (b *Buckets) Check(ctx context.Context) (err error) {
	if b.checked.Load() {
		return nil
	}
	if b.Previous != nil {
		err = b.markMigrating(ctx)
	} else if incomplete, statErr := b.incomplete(ctx); incomplete {
		err = status.Error(codes.InvalidArgument, "a storage migration is unfinished: set snapshotter.previous_storage to the old storage again, and run `coppice storage migrate`")
	} else {
		err = statErr
	}
	b.checked.Store(err == nil)
	return err
}

func (b *Buckets) incomplete(ctx context.Context) (bool, error) {
	_, err := b.Current.Version(ctx, bucket.Incomplete)
	if errors.Is(err, bucket.ErrAbsent) {
		return false, nil
	}
	return err == nil, err
}

// markMigrating writes a marker to both buckets, once. It stops garbage collection on hosts that
// know only the previous bucket, since they cannot see which packs the current one needs.
func (b *Buckets) markMigrating(ctx context.Context) error {
	current, err := b.ID(ctx)
	if err != nil {
		return err
	}
	mark, err := seal.Encode(bucket.Successor, &storedv1.Identity{Id: current})
	if err != nil {
		return err
	}
	if old, _, err := b.Previous.Get(ctx, bucket.Successor); bytes.Equal(old, mark) || (err != nil && !errors.Is(err, bucket.ErrAbsent)) {
		return err
	}
	if previous, err := bucketID(ctx, b.Previous); err != nil {
		return err
	} else if previous == current {
		return status.Error(codes.InvalidArgument, "snapshotter.previous_storage and snapshotter.storage are the same bucket, or copies of it: remove snapshotter.previous_storage")
	}
	// Data keys in the new bucket would hide those that the previous bucket is encrypted with.
	for _, err := range b.Current.List(ctx, bucket.Keys) {
		return cmp.Or(err, status.Error(codes.InvalidArgument, "snapshotter.storage has been used before, so nothing can be moved into it: name an empty bucket, prefix or directory"))
	}
	if _, err := b.Current.Put(ctx, bucket.Incomplete, nil); err != nil {
		return err
	}
	_, err = b.Previous.Put(ctx, bucket.Successor, mark)
	return err
}
