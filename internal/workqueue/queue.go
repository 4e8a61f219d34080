package workqueue

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/coppice/coppice/internal/database"
)

// Probe adds commands that read an organisation's keys to a pipeline. The function that it
// returns says when the organisation next has work, and returns the zero time if it has none.
type Probe func(ctx context.Context, pipe redis.Pipeliner, org string) (next func() time.Time)

// NowIf returns a probe's result for work that is either due or absent.
func NowIf(hasWork bool) time.Time {
	if hasWork {
		return time.Unix(0, 0)
	}
	return time.Time{}
}

// Exists is the probe for work that is due while one of the organisation's keys exists.
func Exists(key string) Probe {
	return func(ctx context.Context, pipe redis.Pipeliner, org string) func() time.Time {
		count := pipe.Exists(ctx, database.OrgKey(org, key))
		return func() time.Time { return NowIf(count.Val() > 0) }
	}
}

// FirstScore is the probe for a sorted set whose scores are due times in Unix milliseconds.
func FirstScore(key string) Probe {
	return func(ctx context.Context, pipe redis.Pipeliner, org string) func() time.Time {
		first := pipe.ZRangeWithScores(ctx, database.OrgKey(org, key), 0, 0)
		return func() time.Time {
			if len(first.Val()) == 0 {
				return time.Time{}
			}
			return time.UnixMilli(int64(first.Val()[0].Score))
		}
	}
}

// Queue holds the organisations that have one kind of work, ordered by when it is due. It lags
// a little behind Redis, so a loop must read an organisation's records before it acts.
type Queue struct {
	watcher *Watcher

	mu      sync.Mutex
	sorted  []entry
	dueTime map[string]time.Time
}

type entry struct {
	due time.Time
	org string
}

func compareEntries(a, b entry) int { return cmp.Or(a.due.Compare(b.due), cmp.Compare(a.org, b.org)) }

// Queue returns a new queue, which the watcher fills from a probe.
func (w *Watcher) Queue(probe Probe) *Queue {
	q := &Queue{watcher: w, dueTime: map[string]time.Time{}}
	w.AddReader(func(ctx context.Context, pipe redis.Pipeliner, org string) func() {
		next := probe(ctx, pipe, org)
		return func() { q.set(org, next()) }
	})
	return q
}

// Due returns the organisations whose work is due, and has them probed again. Each stays in
// the queue until its work is done. The signature suits a loop's list; it never fails.
func (q *Queue) Due(context.Context) ([]string, error) {
	orgs := q.Before(time.Now())
	q.watcher.markChanged(orgs...)
	return orgs, nil
}

// Take is like Due, but removes the organisations until they change or the safety net reads
// them. Use it for work that is not urgent, and that a probe cannot tell is done.
func (q *Queue) Take(context.Context) ([]string, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	orgs := q.before(time.Now())
	q.sorted = slices.Delete(q.sorted, 0, len(orgs))
	for _, org := range orgs {
		delete(q.dueTime, org)
	}
	return orgs, nil
}

// Before returns the organisations that have work due before a time.
func (q *Queue) Before(limit time.Time) []string {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.before(limit)
}

func (q *Queue) before(limit time.Time) (orgs []string) {
	for _, e := range q.sorted {
		if !e.due.Before(limit) {
			break
		}
		orgs = append(orgs, e.org)
	}
	return orgs
}

func (q *Queue) set(org string, due time.Time) {
	q.mu.Lock()
	defer q.mu.Unlock()
	due = due.Round(0) // Monotonic and wall clock readings would not sort consistently.
	old := q.dueTime[org]
	if old.Equal(due) {
		return
	}
	if i, found := slices.BinarySearchFunc(q.sorted, entry{old, org}, compareEntries); found {
		q.sorted = slices.Delete(q.sorted, i, i+1)
		delete(q.dueTime, org)
	}
	if !due.IsZero() {
		i, _ := slices.BinarySearchFunc(q.sorted, entry{due, org}, compareEntries)
		q.sorted, q.dueTime[org] = slices.Insert(q.sorted, i, entry{due, org}), due
	}
}
