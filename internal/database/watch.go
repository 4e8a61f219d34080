package database

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc/status"
)

// recheckEvery bounds the wait when Redis drops a notification.
const recheckEvery = 500 * time.Millisecond

// topic selects one message on a channel, or all of them if subject is empty.
type topic struct{ channel, subject string }

type watches struct {
	mu      sync.Mutex
	waiting map[topic]map[chan struct{}]bool
}

// Listen subscribes to the channels that match pattern, and wakes callers of WaitUntil. It returns
// when ctx ends.
func (db *DB) Listen(ctx context.Context, pattern string) {
	subscription := db.Redis.PSubscribe(ctx, pattern)
	context.AfterFunc(ctx, func() { subscription.Close() })
	for message := range subscription.Channel() {
		db.watches.wake(topic{message.Channel, message.Payload})
		db.watches.wake(topic{message.Channel, ""})
	}
}

// WaitUntil calls check now, and again whenever subject may have been published on channel, until
// check reports done or fails. An empty subject matches any message.
func (db *DB) WaitUntil(ctx context.Context, channel, subject string, check func() (done bool, err error)) error {
	changed, stop := db.watches.add(topic{channel, subject})
	defer stop()
	for {
		if done, err := check(); done || err != nil {
			return err
		}
		select {
		case <-changed:
		case <-time.After(recheckEvery):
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
