package secrets

import (
	"context"
	"sync/atomic"

	"github.com/coppice/coppice/internal/database"
)

// feed notifies any number of subscribers when a counter in Redis changes.
type feed struct {
	changed     atomic.Pointer[chan struct{}]
	stop        func()
	subscribers int
}

// startFeed watches a counter whose changes are published on a channel of the same name.
func startFeed(db *database.DB, key string) *feed {
	ctx, stop := context.WithCancel(context.Background())
	f := &feed{stop: stop}
	f.changed.Store(new(make(chan struct{})))
	go func() {
		var seen *string
		_ = db.WaitUntil(ctx, key, "", func() (bool, error) {
			counter, err := database.Get(ctx, func() (string, error) { return db.Redis.Get(ctx, key).Result() })
			// Wake the subscribers after an error too, so that they read Redis themselves and fail.
			if err != nil || seen == nil || counter != *seen {
				close(*f.changed.Swap(new(make(chan struct{}))))
			}
			seen = &counter
			return false, nil
		})
	}()
	return f
}

// next returns a channel that the next change closes.
func (f *feed) next() <-chan struct{} { return *f.changed.Load() }

// subscribe returns the feed of an organisation's changes. All its sessions share one feed, so that the
// load on Redis does not grow with their number.
func (s *Store) subscribe(org string) *feed {
	s.feedsMu.Lock()
	defer s.feedsMu.Unlock()
	f := s.feeds[org]
	if f == nil {
		f = startFeed(s.db, database.OrgKey(org, revisionKey))
		s.feeds[org] = f
	}
	f.subscribers++
	return f
}

func (s *Store) unsubscribe(org string, f *feed) {
	s.feedsMu.Lock()
	defer s.feedsMu.Unlock()
	if f.subscribers--; f.subscribers == 0 {
		f.stop()
		delete(s.feeds, org)
	}
}
