package migration

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"strings"

	storagev1 "github.com/coppice/coppice/proto/coppice/storage/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
)

// previousVersionPrefix marks the version of an object that only the previous bucket has.
const previousVersionPrefix = "previous:"

// overlay combines two buckets. It writes to the current one, whose objects hide those of the
// previous one.
type overlay struct{ *Buckets }

func (o overlay) Put(ctx context.Context, key string, data []byte) (string, error) {
	if err := o.Check(ctx); err != nil {
		return "", err
	}
	return o.Current.Put(ctx, key, data)
}

func (o overlay) Swap(ctx context.Context, key, version string, data []byte) (string, error) {
	if err := o.Check(ctx); err != nil {
		return "", err
	}
	if old, ok := strings.CutPrefix(version, previousVersionPrefix); ok || version == "" {
		found, err := o.Previous.Version(ctx, key)
		if err != nil && !errors.Is(err, bucket.ErrAbsent) {
			return "", err
		}
		if found != old {
			return "", fmt.Errorf("%s: %w", key, bucket.ErrConflict)
		}
		version = ""
	}
	return o.Current.Swap(ctx, key, version, data)
}

func (o overlay) Read(ctx context.Context, request *storagev1.GetRequest, buffer []byte) ([]byte, string, error) {
	data, version, err := o.Current.Read(ctx, request, buffer)
	if errors.Is(err, bucket.ErrAbsent) {
		if data, version, err = o.Previous.Read(ctx, request, buffer); err == nil {
			version = previousVersionPrefix + version
		}
	}
	return data, version, err
}

func (o overlay) Version(ctx context.Context, key string) (string, error) {
	version, err := o.Current.Version(ctx, key)
	if errors.Is(err, bucket.ErrAbsent) {
		if version, err = o.Previous.Version(ctx, key); err == nil {
			version = previousVersionPrefix + version
		}
	}
	return version, err
}

// Delete deletes from the previous bucket first, because a running copy checks there whether its
// object still exists.
func (o overlay) Delete(ctx context.Context, keys ...string) error {
	if err := o.Previous.Delete(ctx, keys...); err != nil {
		return err
	}
	return o.Current.Delete(ctx, keys...)
}

func (o overlay) List(ctx context.Context, prefix string) iter.Seq2[*bucket.Object, error] {
	return func(yield func(*bucket.Object, error) bool) {
		for found, err := range o.listBoth(ctx, prefix) {
			if found.current == nil && err == nil {
				found.current, found.previous.Version = found.previous, previousVersionPrefix+found.previous.GetVersion()
			}
			if !yield(found.current, err) {
				return
			}
		}
	}
}

// pair is what each bucket has under one key.
type pair struct{ current, previous *bucket.Object }

// listBoth merges the listings of both buckets, and stops at the first error.
func (b *Buckets) listBoth(ctx context.Context, prefix string) iter.Seq2[pair, error] {
	return func(yield func(pair, error) bool) {
		nextCurrent, stopCurrent := iter.Pull2(b.Current.List(ctx, prefix))
		defer stopCurrent()
		nextPrevious, stopPrevious := iter.Pull2(b.Previous.List(ctx, prefix))
		defer stopPrevious()

		var head pair
		for {
			var err error
			if head.current == nil {
				head.current, err, _ = nextCurrent()
			}
			if head.previous == nil && err == nil {
				head.previous, err, _ = nextPrevious()
			}
			if err != nil {
				yield(pair{}, err)
				return
			}
			var first pair
			switch order := strings.Compare(head.current.GetKey(), head.previous.GetKey()); {
			case head == pair{}:
				return
			case head.current == nil, head.previous != nil && order > 0:
				first.previous, head.previous = head.previous, nil
			case head.previous == nil, order < 0:
				first.current, head.current = head.current, nil
			default:
				first, head = head, pair{}
			}
			if !yield(first, nil) {
				return
			}
		}
	}
}
