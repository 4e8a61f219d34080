package secrets

import (
	"context"
	"sync/atomic"

	"github.com/coppice/coppice/internal/database"
)

// feed tells any number of followers that a counter in Redis has changed.
type feed struct {
	changed   atomic.Pointer[chan struct{}]
	stop      func()
	followers int
}

// startFeed follows a counter whose changes are published under its own key.
func startFeed(db *database.DB, key string) *feed {
	ctx, stop := context.WithCancel(context.Background())
	f := &feed{stop: stop}
	f.changed.Store(new(make(chan struct{})))
	go func() {
		var seen *string
		_ = db.WaitUntil(ctx, key, "", func() (bool, error) {
			counter, err := database.Get(ctx, func() (string, error) { return db.Redis.Get(ctx, key).Result() })
			// After a failure, followers look for themselves, and so fail too.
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

// follow returns the feed of an organisation's changes. All its sessions share
// one, so that while nothing changes they cost Redis no more than one does.
func (s *Store) follow(org string) *feed {
	s.feedsMu.Lock()
	defer s.feedsMu.Unlock()
	f := s.feeds[org]
	if f == nil {
		f = startFeed(s.db, database.OrgKey(org, revisionKey))
		s.feeds[org] = f
	}
	f.followers++
	return f
}

func (s *Store) unfollow(org string, f *feed) {
	s.feedsMu.Lock()
	defer s.feedsMu.Unlock()
	if f.followers--; f.followers == 0 {
		f.stop()
		delete(s.feeds, org)
	}
}
