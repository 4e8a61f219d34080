package garbage

import (
	"context"
	"maps"
	"strings"
	"sync"
	"time"

	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
)

// maxWritten bounds what is remembered while no collection comes to an end.
const maxWritten = 1 << 20

// Census knows what each owner's packs take. It asks storage nothing: it has the
// collector's last listing, and what this host has written since.
type Census struct {
	bucket.Backend

	mu     sync.Mutex
	listed map[bucket.Owner]uint64
	// taken is when that listing began.
	taken   time.Time
	written map[string]written
}

// written is an object that may be newer than the listing.
type written struct {
	bytes uint64
	at    time.Time
}

// Put implements bucket.Backend.
func (c *Census) Put(ctx context.Context, key string, data []byte) (string, error) {
	version, err := c.Backend.Put(ctx, key, data)
	if err == nil && strings.HasPrefix(key, bucket.Packs) {
		c.mu.Lock()
		defer c.mu.Unlock()
		if len(c.written) < maxWritten {
			c.written[key] = written{uint64(len(data)), time.Now()}
		}
	}
	return version, err
}

// Bytes says what each owner has, and as of when. That is zero before the first listing.
func (c *Census) Bytes() (map[bucket.Owner]uint64, time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	bytes := map[bucket.Owner]uint64{}
	maps.Copy(bytes, c.listed)
	for key, object := range c.written {
		bytes[bucket.OwnerIn(key)] += object.bytes
	}
	return bytes, c.taken
}

// settle takes in a listing of the objects' sizes by key. Unneeded packs count for nobody.
func (c *Census) settle(began time.Time, sizes map[string]uint64, unneeded []string) {
	garbage, listed := map[bucket.Pack]bool{}, map[bucket.Owner]uint64{}
	for _, pack := range unneeded {
		garbage[bucket.Pack(pack)] = true
	}
	for key, size := range sizes {
		if !garbage[bucket.PackIn(key)] {
			listed[bucket.OwnerIn(key)] += size
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.listed, c.taken = listed, began
	maps.DeleteFunc(c.written, func(key string, object written) bool {
		_, seen := sizes[key]
		return seen || object.at.Before(began)
	})
}
