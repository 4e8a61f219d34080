package seal

import (
	"context"

	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
)

// MaxReads is how often bytes must fail their check before the fault is laid on what is
// stored, and not on its way here.
const MaxReads = 5

// Get reads an object and its version, again while it fails its checksum. Decode tells
// whether the last read did.
func Get(ctx context.Context, objects *bucket.Bucket, key string) (object []byte, version string, err error) {
	for range MaxReads {
		if object, version, err = objects.Get(ctx, key); err != nil || isWhole(key, object) {
			break
		}
	}
	return object, version, err
}
