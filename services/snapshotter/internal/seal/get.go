package seal

import (
	"context"

	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
)

// MaxReads is how many reads must fail their checksum before the stored object counts as damaged,
// and not merely corrupted in transit.
const MaxReads = 5

// Get reads an object and its version, and retries while the checksum fails. If the last read
// fails it too, Decode reports that.
func Get(ctx context.Context, objects *bucket.Bucket, key string) (object []byte, version string, err error) {
	for range MaxReads {
		if object, version, err = objects.Get(ctx, key); err != nil || checksumMatches(key, object) {
			break
		}
	}
	return object, version, err
}
