package auditlog

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/coppice/coppice/internal/auditqueue"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/workqueue"
)

const (
	archiveInterval = 250 * time.Millisecond
	collectInterval = time.Second
	// retryDelay limits the rate of attempts while the bucket or the credentials service is down.
	retryDelay = 2 * time.Second
	// writerTimeout is how long a writer that has not sent its last batch may be silent.
	writerTimeout = 3 * auditqueue.MaxSilence
)

// Run archives entries, reports writers that have disappeared, and collects the credentials
// service's records, until ctx ends.
func (l *Log) Run(ctx context.Context) {
	var loops sync.WaitGroup
	loops.Go(func() { l.watcher.Run(ctx) })
	loops.Go(func() {
		repeat(ctx, archiveInterval, "archive audit records", func() error {
			orgs, err := l.due.Due(ctx)
			return cmp.Or(err, forEach(ctx, orgs, l.maintain))
		})
	})
	loops.Go(func() {
		repeat(ctx, collectInterval, "collect the credentials service's audit records", func() error {
			// Fetch the key early, so that it is cached before the next outage.
			if _, err := l.keys.root(ctx); err != nil {
				return err
			}
			return l.collectAll(ctx)
		})
	})
	loops.Wait()
}

// repeat calls do at intervals until ctx ends, and logs the first of consecutive failures.
func repeat(ctx context.Context, interval time.Duration, doing string, do func() error) {
	for delay, failing := time.Duration(0), false; rpc.Sleep(ctx, delay) == nil; {
		err := do()
		if err != nil && !failing && ctx.Err() == nil {
			slog.Warn("could not "+doing, "error", err)
		}
		if delay, failing = interval, err != nil; failing {
			delay = retryDelay
		}
	}
}

// forEach calls do for every organisation, even after a failure, and returns the first error.
func forEach(ctx context.Context, orgs []string, do func(ctx context.Context, org string) error) (err error) {
	for _, org := range orgs {
		err = cmp.Or(err, do(ctx, org))
	}
	return err
}

func (l *Log) maintain(ctx context.Context, org string) error {
	// Before this scheduler started, writers may have had nobody to send to.
	if time.Since(l.started) > writerTimeout {
		if err := l.reportSilentWriters(ctx, org, time.Now().Add(-writerTimeout)); err != nil {
			return err
		}
	}
	return l.archiveDue(ctx, org)
}

// nextWork is a workqueue.Probe for the earliest time at which maintain may have work.
func (l *Log) nextWork(ctx context.Context, pipe redis.Pipeliner, org string) func() time.Time {
	fields, writers := pipe.HLen(ctx, logKey(org)), pipe.ZRangeWithScores(ctx, writersKey(org), 0, 0)
	return func() time.Time {
		var times []time.Time
		if entries := fields.Val() - stateFields; entries >= int64(l.segmentSize()) {
			return workqueue.NowIf(true)
		} else if entries > 0 {
			times = append(times, time.UnixMilli(l.orgState(org).oldestMillis.Load()).Add(l.archiveAfter))
		}
		for _, writer := range writers.Val() {
			times = append(times, time.UnixMilli(max(int64(writer.Score), l.started.UnixMilli())).Add(writerTimeout))
		}
		if len(times) == 0 {
			return time.Time{}
		}
		return slices.MinFunc(times, time.Time.Compare)
	}
}
