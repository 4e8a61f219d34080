package garbage

import (
	"context"
	"maps"
	"strings"
	"sync"
	"time"

	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
)

// maxWritten bounds the memory used if no collection finishes for a long time.
const maxWritten = 1 << 20

// Usage tracks the size of each owner's packs without calling storage. It adds what this host has
// written to the collector's last listing.
type Usage struct {
	bucket.Backend

	mu     sync.Mutex
	listed map[bucket.Owner]uint64
	// listedAt is when that listing began.
	listedAt time.Time
	written  map[string]writtenObject
}

// writtenObject is an object that may be newer than the listing.
type writtenObject struct {
	bytes uint64
	at    time.Time
}

// Put implements bucket.Backend.
func (u *Usage) Put(ctx context.Context, key string, data []byte) (string, error) {
	version, err := u.Backend.Put(ctx, key, data)
	if err == nil && strings.HasPrefix(key, bucket.Packs) {
		u.mu.Lock()
		defer u.mu.Unlock()
		if len(u.written) < maxWritten {
			u.written[key] = writtenObject{uint64(len(data)), time.Now()}
		}
	}
	return version, err
}

// Bytes returns each owner's total, and the time of the listing, which is zero before the first.
func (u *Usage) Bytes() (map[bucket.Owner]uint64, time.Time) {
	u.mu.Lock()
	defer u.mu.Unlock()
	bytes := map[bucket.Owner]uint64{}
	maps.Copy(bytes, u.listed)
	for key, object := range u.written {
		bytes[bucket.OwnerIn(key)] += object.bytes
	}
	return bytes, u.listedAt
}

// setListing stores a new listing of object sizes by key. Unneeded packs are not counted.
func (u *Usage) setListing(began time.Time, sizes map[string]uint64, unneeded []string) {
	garbage, listed := map[bucket.Pack]bool{}, map[bucket.Owner]uint64{}
	for _, pack := range unneeded {
		garbage[bucket.Pack(pack)] = true
	}
	for key, size := range sizes {
		if !garbage[bucket.PackIn(key)] {
			listed[bucket.OwnerIn(key)] += size
		}
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	u.listed, u.listedAt = listed, began
	maps.DeleteFunc(u.written, func(key string, object writtenObject) bool {
		_, seen := sizes[key]
		return seen || object.at.Before(began)
	})
}
