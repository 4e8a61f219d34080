package pack

import (
	"math"
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
)

const (
	// maxCachedChunks is about 14 GiB of data, in about 40 MiB of memory.
	maxCachedChunks = 440_000
	// indexCost is the memory overhead of an index, counted in chunks.
	indexCost = 4
	// maxSummaries is up to 512 GiB of data, in about 8 MiB of memory.
	maxSummaries = 1 << 15
)

// indexCache holds the most recently used pack indexes. A miss costs a download, or a chunk that
// is stored twice. A hit does not prove that the pack still exists.
type indexCache struct {
	mu      sync.Mutex
	indexes *simplelru.LRU[bucket.Pack, *index]
	chunks  map[seal.ID]*index
	cost    int
	// summaries outlast the indexes, so that checking a large image's packs downloads nothing.
	summaries *simplelru.LRU[bucket.Pack, summary]
}

// summary is what an index says of its whole pack.
type summary struct {
	indexVersion string
	packSize     uint64
}

func newIndexCache() (*indexCache, error) {
	c := &indexCache{chunks: map[seal.ID]*index{}}
	var err error
	if c.summaries, err = simplelru.NewLRU[bucket.Pack, summary](maxSummaries, nil); err != nil {
		return nil, err
	}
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

func (c *indexCache) add(x *index) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.indexes.Remove(x.pack)
	for c.cost += len(x.ids) + indexCost; c.cost > maxCachedChunks && c.indexes.Len() > 0; {
		c.indexes.RemoveOldest()
	}
	c.indexes.Add(x.pack, x)
	c.summaries.Add(x.pack, summary{x.version, x.packSize})
	for _, id := range x.ids {
		c.chunks[id] = x
	}
}

func (c *indexCache) remove(pack bucket.Pack) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.indexes.Remove(pack)
	c.summaries.Remove(pack)
}

// index returns a pack's index, or nil if it is not cached.
func (c *indexCache) index(pack bucket.Pack) *index {
	c.mu.Lock()
	defer c.mu.Unlock()
	x, _ := c.indexes.Get(pack)
	return x
}

// summary returns the zero value if the pack's index has not been seen lately.
func (c *indexCache) summary(pack bucket.Pack) summary {
	c.mu.Lock()
	defer c.mu.Unlock()
	found, _ := c.summaries.Get(pack)
	return found
}

// findChunk returns a cached index that lists the chunk, or nil.
func (c *indexCache) findChunk(id seal.ID) *index {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.chunks[id]
}
