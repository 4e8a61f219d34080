package workqueue

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/testbed"
)

const (
	listKey, jobsKey = "coppice:test-organisations", "jobs"
	// crowd is so many organisations that the safety net cannot make a test pass.
	crowd   = 600
	timeout = 30 * time.Second
)

// process is one service's connection, watcher and queue.
type process struct {
	t       *testing.T
	db      *database.DB
	watcher *Watcher
	queue   *Queue
}

func newProcess(t *testing.T, settings config.Redis) *process {
	db, err := database.Open(settings)
	require.NoError(t, err)
	t.Cleanup(func() { _ = db.Close() })
	watcher := NewWatcher(db, "test-work", listKey)
	return &process{t, db, watcher, watcher.Queue(FirstScore(jobsKey))}
}

// run starts the watcher, and waits until it has read every one of orgs.
func (p *process) run(orgs []string) {
	seen := p.watcher.Queue(func(context.Context, redis.Pipeliner, string) func() time.Time {
		return func() time.Time { return NowIf(true) }
	})
	go p.watcher.Run(p.t.Context())
	p.await(seen, orgs)
}

func (p *process) register(count int) (orgs []string) {
	for i := range count {
		orgs = append(orgs, fmt.Sprintf("org-%04d", i))
	}
	require.NoError(p.t, p.db.Redis.SAdd(p.t.Context(), listKey, orgs).Err())
	return orgs
}

// addJobs gives each organisation a job that is due, with or without a notice.
func (p *process) addJobs(orgs []string, notify bool) {
	for _, org := range orgs {
		txn := p.db.Begin(org, rand.Text())
		txn.Do("ZADD", txn.Key(jobsKey), 1, "job")
		if notify {
			p.watcher.Notify(txn)
		}
		require.NoError(p.t, txn.Commit(p.t.Context()))
	}
}

// await waits until exactly the wanted organisations are due, apart from any that are ignored.
func (p *process) await(queue *Queue, want []string, ignored ...string) {
	p.t.Helper()
	require.EventuallyWithT(p.t, func(c *assert.CollectT) {
		due := slices.DeleteFunc(queue.Before(time.Now()), func(org string) bool { return slices.Contains(ignored, org) })
		assert.True(c, slices.Equal(want, due), "%d organisations are due, and %d should be", len(due), len(want))
	}, timeout, 50*time.Millisecond)
}

// everyTenth spreads over the safety net's whole cycle, which takes longer than the timeout.
func everyTenth(orgs []string) (some []string) {
	for chunk := range slices.Chunk(orgs, 10) {
		some = append(some, chunk[0])
	}
	return some
}

func TestWorkIsFoundAlthoughItsWriterHasDied(t *testing.T) {
	t.Parallel()
	settings := config.Redis{URL: testbed.Redis(t)}
	writer, running, later := newProcess(t, settings), newProcess(t, settings), newProcess(t, settings)
	orgs := writer.register(crowd)
	running.run(orgs)

	writer.addJobs(everyTenth(orgs), true) // The writer's own watcher never runs.
	running.await(running.queue, everyTenth(orgs))
	later.run(orgs)
	later.await(later.queue, everyTenth(orgs))
}

func TestABrokenSubscriptionCausesAFullScan(t *testing.T) {
	t.Parallel()
	p := newProcess(t, config.Redis{URL: testbed.Redis(t)})
	orgs := p.register(crowd)
	p.run(orgs)
	p.addJobs(everyTenth(orgs), false)
	require.NoError(t, p.db.Redis.ClientKillByFilter(t.Context(), "TYPE", "pubsub").Err())
	p.await(p.queue, everyTenth(orgs))
}

func TestTheSafetyNetFindsWorkWithoutANotice(t *testing.T) {
	t.Parallel()
	p := newProcess(t, config.Redis{URL: testbed.Redis(t)})
	orgs := p.register(scanBatch + 1)
	p.run(orgs)
	p.addJobs(orgs, false)
	p.await(p.queue, orgs)
}

func TestAnOrganisationStaysDueUntilItsWorkIsDone(t *testing.T) {
	t.Parallel()
	p := newProcess(t, config.Redis{URL: testbed.Redis(t)})
	p.run(nil)
	orgs := []string{"unlisted"} // The safety net never reads it.
	p.addJobs(orgs, true)
	p.await(p.queue, orgs)

	require.NoError(t, p.db.Redis.Del(t.Context(), database.OrgKey(orgs[0], jobsKey)).Err())
	due, err := p.queue.Due(t.Context())
	require.NoError(t, err)
	assert.Equal(t, orgs, due)
	p.await(p.queue, nil)
}

func TestAQueueIsOrderedByDueTime(t *testing.T) {
	q, now := NewWatcher(nil, "", "").Queue(nil), time.Now()
	q.set("future", now.Add(time.Hour))
	q.set("postponed", now.Add(-time.Hour))
	q.set("second", now.Add(-time.Second))
	q.set("first", now.Add(-time.Minute))
	q.set("done", now.Add(-time.Minute))
	q.set("postponed", now.Add(time.Minute))
	q.set("done", time.Time{})
	assert.Equal(t, []string{"first", "second"}, q.Before(now))

	taken, err := q.Take(t.Context())
	require.NoError(t, err)
	assert.Equal(t, []string{"first", "second"}, taken)
	q.set("first", now.Add(-time.Minute))
	assert.Equal(t, []string{"first", "postponed", "future"}, q.Before(now.Add(2*time.Hour)))
}
