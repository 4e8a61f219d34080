package store

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc/status"
)

// lookAgainAfter bounds the wait when a notice was lost, as Redis may lose them.
const lookAgainAfter = time.Second

// topic is one session's changes, or with an empty id all an organisation's.
type topic struct{ channel, sessionID string }

type watches struct {
	mu      sync.Mutex
	waiting map[topic]map[chan struct{}]bool
}

// Listen passes on the notices that Until waits for, until ctx ends.
func (s *Store) Listen(ctx context.Context) {
	subscription := s.redis.PSubscribe(ctx, orgKey("*", "changes"))
	context.AfterFunc(ctx, func() { subscription.Close() })
	for message := range subscription.Channel() {
		s.watches.wake(topic{message.Channel, message.Payload})
		s.watches.wake(topic{message.Channel, ""})
	}
}

// Until calls check now, and again whenever the session may have changed, until
// it is done or fails. An empty id stands for any session.
func (s *Store) Until(ctx context.Context, org, sessionID string, check func() (done bool, err error)) error {
	changed, stop := s.watches.add(topic{orgKey(org, "changes"), sessionID})
	defer stop()
	for {
		if done, err := check(); done || err != nil {
			return err
		}
		select {
		case <-changed:
		case <-time.After(lookAgainAfter):
		case <-ctx.Done():
			return status.FromContextError(ctx.Err()).Err()
		}
	}
}

func (w *watches) add(t topic) (changed chan struct{}, stop func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.waiting == nil {
		w.waiting = map[topic]map[chan struct{}]bool{}
	}
	if w.waiting[t] == nil {
		w.waiting[t] = map[chan struct{}]bool{}
	}
	changed = make(chan struct{}, 1)
	w.waiting[t][changed] = true
	return changed, func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		if delete(w.waiting[t], changed); len(w.waiting[t]) == 0 {
			delete(w.waiting, t)
		}
	}
}

func (w *watches) wake(t topic) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for changed := range w.waiting[t] {
		select {
		case changed <- struct{}{}:
		default:
		}
	}
}
