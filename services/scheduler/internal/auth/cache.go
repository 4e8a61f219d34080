package auth

import (
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
)

const cacheSize = 16384

// cache keeps values read from the database for a fixed time.
type cache[Value any] struct {
	entries *lru.Cache[string, cacheEntry[Value]]
	ttl     time.Duration
}

type cacheEntry[Value any] struct {
	value    Value
	loadTime time.Time
}

func newCache[Value any](ttl time.Duration) cache[Value] {
	entries, _ := lru.New[string, cacheEntry[Value]](cacheSize) // It fails only for a size below one.
	return cache[Value]{entries, ttl}
}

// get returns the cached value, or loads it. Errors are not cached.
func (c cache[Value]) get(key string, load func() (Value, error)) (Value, error) {
	if entry, ok := c.entries.Get(key); ok && time.Since(entry.loadTime) < c.ttl {
		return entry.value, nil
	}
	loadTime := time.Now()
	value, err := load()
	if err == nil {
		c.entries.Add(key, cacheEntry[Value]{value, loadTime})
	}
	return value, err
}

// peek returns the cached value even if it has expired.
func (c cache[Value]) peek(key string) Value {
	entry, _ := c.entries.Peek(key)
	return entry.value
}
