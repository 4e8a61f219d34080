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

// inPrevious begins the version of an object that only the previous bucket has.
const inPrevious = "previous:"

// overlay is two buckets as one. It writes to the present one, whose objects hide
// those of the previous.
type overlay struct{ *Buckets }

func (o overlay) Put(ctx context.Context, key string, data []byte) (string, error) {
	if err := o.Check(ctx); err != nil {
		return "", err
	}
	return o.Present.Put(ctx, key, data)
}

func (o overlay) Swap(ctx context.Context, key, version string, data []byte) (string, error) {
	if err := o.Check(ctx); err != nil {
		return "", err
	}
	if old, ok := strings.CutPrefix(version, inPrevious); ok || version == "" {
		found, err := o.Previous.Version(ctx, key)
		if err != nil && !errors.Is(err, bucket.ErrAbsent) {
			return "", err
		}
		if found != old {
			return "", fmt.Errorf("%s: %w", key, bucket.ErrConflict)
		}
		version = ""
	}
	return o.Present.Swap(ctx, key, version, data)
}

func (o overlay) Read(ctx context.Context, request *storagev1.GetRequest, buffer []byte) ([]byte, string, error) {
	data, version, err := o.Present.Read(ctx, request, buffer)
	if errors.Is(err, bucket.ErrAbsent) {
		if data, version, err = o.Previous.Read(ctx, request, buffer); err == nil {
			version = inPrevious + version
		}
	}
	return data, version, err
}

func (o overlay) Version(ctx context.Context, key string) (string, error) {
	version, err := o.Present.Version(ctx, key)
	if errors.Is(err, bucket.ErrAbsent) {
		if version, err = o.Previous.Version(ctx, key); err == nil {
			version = inPrevious + version
		}
	}
	return version, err
}

// Delete takes the previous bucket first, which is how a copy under way learns of it.
func (o overlay) Delete(ctx context.Context, keys ...string) error {
	if err := o.Previous.Delete(ctx, keys...); err != nil {
		return err
	}
	return o.Present.Delete(ctx, keys...)
}

func (o overlay) List(ctx context.Context, prefix string) iter.Seq2[*bucket.Object, error] {
	return func(yield func(*bucket.Object, error) bool) {
		for found, err := range o.both(ctx, prefix) {
			if found.present == nil && err == nil {
				found.present, found.previous.Version = found.previous, inPrevious+found.previous.GetVersion()
			}
			if !yield(found.present, err) {
				return
			}
		}
	}
}

// pair is what each bucket has under one key.
type pair struct{ present, previous *bucket.Object }

// both merges the buckets' lists, and ends at an error.
func (b *Buckets) both(ctx context.Context, prefix string) iter.Seq2[pair, error] {
	return func(yield func(pair, error) bool) {
		nextPresent, stopPresent := iter.Pull2(b.Present.List(ctx, prefix))
		defer stopPresent()
		nextPrevious, stopPrevious := iter.Pull2(b.Previous.List(ctx, prefix))
		defer stopPrevious()

		var head pair
		for {
			var err error
			if head.present == nil {
				head.present, err, _ = nextPresent()
			}
			if head.previous == nil && err == nil {
				head.previous, err, _ = nextPrevious()
			}
			if err != nil {
				yield(pair{}, err)
				return
			}
			var first pair
			switch order := strings.Compare(head.present.GetKey(), head.previous.GetKey()); {
			case head == pair{}:
				return
			case head.present == nil, head.previous != nil && order > 0:
				first.previous, head.previous = head.previous, nil
			case head.previous == nil, order < 0:
				first.present, head.present = head.present, nil
			default:
				first, head = head, pair{}
			}
			if !yield(first, nil) {
				return
			}
		}
	}
}
