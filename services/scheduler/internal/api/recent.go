package api

import (
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
)

const (
	// staleAfter is how long a scheduler goes by what it has read of a key or an organisation.
	staleAfter = 900 * time.Millisecond
	remembered = 16384
)

// recent saves calls a trip to the database.
type recent[Value any] struct {
	values *lru.Cache[string, reading[Value]]
	span   time.Duration
}

type reading[Value any] struct {
	value Value
	at    time.Time
}

func newRecent[Value any](span time.Duration) recent[Value] {
	values, _ := lru.New[string, reading[Value]](remembered) // It refuses only a size below one.
	return recent[Value]{values, span}
}

func (r recent[Value]) get(key string, read func() (Value, error)) (Value, error) {
	if last, ok := r.values.Get(key); ok && time.Since(last.at) < r.span {
		return last.value, nil
	}
	began := time.Now()
	value, err := read()
	if err == nil {
		r.values.Add(key, reading[Value]{value, began})
	}
	return value, err
}

// last is the value that was read last, however long ago.
func (r recent[Value]) last(key string) Value {
	last, _ := r.values.Peek(key)
	return last.value
}
