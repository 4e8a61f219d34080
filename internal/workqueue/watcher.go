// Package workqueue tells background loops which organisations have work that is due, so
// that idle organisations cost them nothing.
//
// The work itself is stored among each organisation's keys, by the transaction that causes it.
// On Redis Cluster that transaction cannot also write a queue that all organisations share, and
// a second write could be lost. So each process keeps its queues in memory, as a cache:
//
//   - A transaction publishes a notice, and every process then reads that organisation again.
//   - A process reads all organisations when it starts, and whenever it may have missed a notice.
//   - As a safety net, it also reads a few organisations every second, in turn.
//
// A crash therefore loses no work, and an unreachable shard delays only its own organisations.
package workqueue

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/time/rate"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/rpc"
)

const (
	// refreshInterval is how long notices are collected, so that a burst of writes causes one read.
	refreshInterval = 250 * time.Millisecond
	// The safety net reads scanBatch organisations every scanInterval, however many there are.
	scanBatch    = 5
	scanInterval = time.Second
	// answerTimeout is how long Redis has to answer a ping or a request for a list.
	answerTimeout = 2 * time.Second

	// parallelReads leaves most of the connections to Redis free for API calls.
	parallelReads = 8
	// A read that takes longer than slowRead no longer counts towards parallelReads, so that
	// an unreachable shard cannot block the reads of the others.
	slowRead = 25 * time.Millisecond
)

// Reader adds commands that read an organisation's keys to a pipeline. The function that it
// returns is called if all the pipeline's commands succeed.
type Reader func(ctx context.Context, pipe redis.Pipeliner, org string) (use func())

// Watcher runs its readers on each organisation that may have changed.
type Watcher struct {
	db             *database.DB
	topic, listKey string

	// fullScan holds a request to read every organisation.
	fullScan chan struct{}
	// reading holds the organisations that are being read.
	reading  sync.Map
	scanned  atomic.Bool
	warnings rate.Sometimes

	mu      sync.Mutex
	readers []Reader
	changed map[string]bool
}

// NewWatcher returns a watcher of the organisations in the Redis set at listKey. Watchers with
// the same topic receive each other's notices, in any process.
func NewWatcher(db *database.DB, topic, listKey string) *Watcher {
	return &Watcher{
		db: db, topic: topic, listKey: listKey,
		fullScan: make(chan struct{}, 1), changed: map[string]bool{}, warnings: rate.Sometimes{Interval: 10 * time.Second},
	}
}

// AddReader adds a reader. If the watcher is running, it reads every organisation again.
func (w *Watcher) AddReader(reader Reader) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.readers = append(w.readers, reader)
	if w.scanned.Load() {
		w.Rescan()
	}
}

// Notify makes a transaction publish a notice. Call it for every transaction that may add work.
func (w *Watcher) Notify(txn *database.Txn) {
	org := txn.Organisation()
	txn.Do("PUBLISH", txn.Key(w.topic), org)
	// Redis may drop the notice, so this process does not depend on it.
	txn.AfterCommit(func() { w.markChanged(org) })
}

// Run keeps the readers up to date until ctx ends.
func (w *Watcher) Run(ctx context.Context) {
	var loops sync.WaitGroup
	loops.Go(func() { w.scan(ctx) })
	loops.Go(func() {
		for rpc.Sleep(ctx, refreshInterval) == nil {
			w.readAll(ctx, w.takeChanged())
		}
	})
	for ctx.Err() == nil {
		w.subscribe(ctx)
		// Without a subscription, only a scan finds what other processes have written.
		w.Rescan()
		_ = rpc.Sleep(ctx, scanInterval)
	}
	loops.Wait()
}

// subscribe receives notices until the connection breaks or stops answering.
func (w *Watcher) subscribe(ctx context.Context) {
	subscription := w.db.Redis.PSubscribe(ctx, database.OrgKey("*", w.topic))
	defer subscription.Close()
	defer context.AfterFunc(ctx, func() { subscription.Close() })()
	for awaitingAnswer := true; ; {
		received, err := subscription.ReceiveTimeout(ctx, answerTimeout)
		switch message := received.(type) {
		case *redis.Subscription:
			w.Rescan()
		case *redis.Message:
			w.markChanged(message.Payload)
		}
		if err != nil && (awaitingAnswer || !errors.Is(err, os.ErrDeadlineExceeded) || subscription.Ping(ctx) != nil) {
			return
		}
		awaitingAnswer = err != nil
	}
}

// scan reads all organisations on request, and otherwise a few at a time.
func (w *Watcher) scan(ctx context.Context) {
	var all, remaining, lastMasters []string
	for full := false; ; {
		select {
		case <-ctx.Done():
			return
		case <-w.fullScan:
			full = true
		case <-time.After(scanInterval):
		}
		// A failover can undo a shard's last writes, and publishes no notice of that.
		if masters := w.masters(ctx); masters != nil {
			full, lastMasters = full || (lastMasters != nil && !slices.Equal(masters, lastMasters)), masters
		}
		var err error
		if full || len(remaining) == 0 {
			all, err = w.list(ctx, all)
		}
		if len(remaining) == 0 {
			remaining = all
		}
		if full {
			w.scanned.Store(true)
			w.readAll(ctx, all)
			full = err != nil // The list was an old one, so the scan is repeated.
		} else {
			count := min(scanBatch, len(remaining))
			w.readAll(ctx, remaining[:count])
			remaining = remaining[count:]
		}
	}
}

// list returns the organisations, or the last list if its shard is unreachable.
func (w *Watcher) list(ctx context.Context, last []string) ([]string, error) {
	limited, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	orgs, err := w.db.Members(limited, w.listKey)
	if err != nil {
		w.warn(ctx, err)
		return last, err
	}
	return orgs, nil
}

// masters returns the sorted addresses of Redis' masters, or nil if they are not known.
func (w *Watcher) masters(ctx context.Context) (addresses []string) {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	_ = w.db.EachMaster(ctx, func(_ context.Context, master *redis.Client) error {
		addresses = append(addresses, master.Options().Addr)
		return nil
	})
	slices.Sort(addresses)
	return addresses
}

// readAll starts a read of each organisation. It does not wait for the last ones to end.
func (w *Watcher) readAll(ctx context.Context, orgs []string) {
	slots := make(chan struct{}, parallelReads)
	for _, org := range orgs {
		if ctx.Err() != nil {
			return
		}
		// Two reads at once could be applied in the wrong order.
		if _, busy := w.reading.LoadOrStore(org, true); busy {
			w.markChanged(org)
			continue
		}
		slots <- struct{}{}
		release := sync.OnceFunc(func() { <-slots })
		slow := time.AfterFunc(slowRead, release)
		go func() {
			defer w.reading.Delete(org)
			defer release()
			defer slow.Stop()
			if err := w.read(ctx, org); err != nil {
				w.warn(ctx, rpc.Wrap(err, "organisation "+org))
				w.markChanged(org)
			}
		}()
	}
}

// read runs all readers on an organisation, in one round trip.
func (w *Watcher) read(ctx context.Context, org string) error {
	w.mu.Lock()
	readers := w.readers
	w.mu.Unlock()
	return database.Retry(ctx, func() error {
		pipe, results := w.db.Redis.Pipeline(), make([]func(), len(readers))
		for i, reader := range readers {
			results[i] = reader(ctx, pipe, org)
		}
		commands, err := pipe.Exec(ctx)
		// Exec returns only the first error, which may just mean that a key is absent.
		for _, command := range commands {
			if err == nil || errors.Is(err, redis.Nil) {
				err = command.Err()
			}
		}
		if err != nil && !errors.Is(err, redis.Nil) {
			return err
		}
		for _, use := range results {
			use()
		}
		return nil
	})
}

// Rescan has every organisation read again soon.
func (w *Watcher) Rescan() {
	select {
	case w.fullScan <- struct{}{}:
	default:
	}
}

func (w *Watcher) markChanged(orgs ...string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, org := range orgs {
		w.changed[org] = true
	}
}

func (w *Watcher) takeChanged() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	changed := w.changed
	w.changed = map[string]bool{}
	return slices.Collect(maps.Keys(changed))
}

// warn logs only some failures, since an outage fails the read of every organisation.
func (w *Watcher) warn(ctx context.Context, err error) {
	if ctx.Err() == nil {
		w.warnings.Do(func() { slog.Warn("could not look for background work", "topic", w.topic, "error", err) })
	}
}
