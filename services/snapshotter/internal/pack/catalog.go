package pack

import (
	"math"
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
)

const (
	// catalogChunks is about 14 GiB of data, in about 40 MiB of memory.
	catalogChunks = 440_000
	// indexCost is what an index takes beside its chunks, counted in chunks.
	indexCost = 4
)

// catalog remembers the indexes used last. It is only a cache: forgetting costs a
// download, or a chunk stored twice, and it never vouches that a pack still exists.
type catalog struct {
	mu      sync.Mutex
	indexes *simplelru.LRU[bucket.Pack, *index]
	chunks  map[seal.ID]*index
	cost    int
}

func newCatalog() (*catalog, error) {
	c := &catalog{chunks: map[seal.ID]*index{}}
	var err error
	c.indexes, err = simplelru.NewLRU(math.MaxInt, func(_ bucket.Pack, x *index) {
		c.cost -= len(x.ids) + indexCost
		for _, id := range x.ids {
			if c.chunks[id] == x {
				delete(c.chunks, id)
			}
		}
	})
	return c, err
}

func (c *catalog) add(x *index) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.indexes.Remove(x.pack)
	for c.cost += len(x.ids) + indexCost; c.cost > catalogChunks && c.indexes.Len() > 0; {
		c.indexes.RemoveOldest()
	}
	c.indexes.Add(x.pack, x)
	for _, id := range x.ids {
		c.chunks[id] = x
	}
}

func (c *catalog) forget(pack bucket.Pack) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.indexes.Remove(pack)
}

// index returns nil for a pack that it does not know.
func (c *catalog) index(pack bucket.Pack) *index {
	c.mu.Lock()
	defer c.mu.Unlock()
	x, _ := c.indexes.Get(pack)
	return x
}

// holder returns nil for a chunk that it does not know.
func (c *catalog) holder(id seal.ID) *index {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.chunks[id]
}
