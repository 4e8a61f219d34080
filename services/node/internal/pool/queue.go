package pool

import (
	"context"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
)

// maxTurn is how long one launch can hold up the next. One that takes longer is probably waiting
// for its disk, not using a processor.
const maxTurn = 500 * time.Millisecond

// launchQueue makes launches take turns, in order. Many at once would compete for the processors,
// so that each would cost more and all would finish last.
type launchQueue struct{ turns *semaphore.Weighted }

// newLaunchQueue allows one launch more than there are processors, since each also waits.
func newLaunchQueue() launchQueue {
	return launchQueue{semaphore.NewWeighted(int64(runtime.NumCPU()) + 1)}
}

// enter waits for a turn, which lasts until done is called or maxTurn has passed.
func (q launchQueue) enter(ctx context.Context) (done func(), _ error) {
	if err := q.turns.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	release := sync.OnceFunc(func() { q.turns.Release(1) })
	timer := time.AfterFunc(maxTurn, release)
	return func() {
		timer.Stop()
		release()
	}, nil
}
