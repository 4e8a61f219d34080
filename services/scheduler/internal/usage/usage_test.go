package usage

import (
	"maps"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/testbed"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
	"github.com/coppice/coppice/services/scheduler/internal/store/usagestore"
)

const org, node, memory = "acme", "one", 1000

// newTracker returns a tracker whose store has a session with the id "running" on the node.
func newTracker(t *testing.T) (Tracker, *testbed.RedisServer) {
	redis := testbed.StartRedis(t, "appendonly no")
	db, err := store.Open(redis.Settings())
	require.NoError(t, err)
	t.Cleanup(func() { _ = db.Close() })
	txn := db.Begin(org)
	txn.PutSession(store.NewSession(&recordv1.Session{
		Session:   &coppicev1.Session{Organisation: org, Id: "running", Node: node, Generation: 1, State: coppicev1.SessionState_SESSION_STATE_RUNNING},
		Operation: &recordv1.Operation{Start: &recordv1.Start{Node: node, Generation: 2}},
	}))
	require.NoError(t, txn.Commit(t.Context()))
	return NewTracker(db, time.Minute), redis
}

// reading returns a reading for a sandbox that keeps half a processor busy.
func reading(session string, held time.Duration) *nodev1.Reading {
	return &nodev1.Reading{
		Ref: &nodev1.SandboxRef{Organisation: org, SessionId: session, Generation: 1},
		Cpu: durationpb.New(held / 2), Held: durationpb.New(held), MemoryBytes: memory,
	}
}

func assertCounted(t *testing.T, tr Tracker, seconds float64) {
	t.Helper()
	total, err := tr.store.TotalUsage(t.Context(), org)
	require.NoError(t, err)
	assert.InDelta(t, seconds/2, total.GetCpuSeconds(), 1e-6)
	assert.InDelta(t, seconds*memory, total.GetMemoryByteSeconds(), 1e-3)
}

func TestRepeatedAndLateReadingsCountOnce(t *testing.T) {
	tr, redis := newTracker(t)
	var racers sync.WaitGroup
	for i := range 24 {
		racers.Go(func() {
			one := reading("gone", time.Duration(i%6+1)*time.Second)
			assert.NoError(t, tr.Count(t.Context(), node, []*nodev1.Reading{one, one}))
		})
	}
	racers.Wait()
	assertCounted(t, tr, 6)

	last := reading("gone", 10*time.Second)
	last.Last = true
	for _, one := range []*nodev1.Reading{last, last, reading("gone", 8*time.Second)} {
		require.NoError(t, tr.Count(t.Context(), node, []*nodev1.Reading{one}))
	}
	assertCounted(t, tr, 10)

	keys := append(redis.Keys(t.Context(), "*:meter:*").Val(), redis.Keys(t.Context(), "*:usage:1:2*").Val()...)
	assert.GreaterOrEqual(t, len(keys), 3)
	for _, key := range keys {
		assert.Positive(t, redis.TTL(t.Context(), key).Val(), key)
	}
}

func TestOnlyANodesOwnSandboxesAreCounted(t *testing.T) {
	tr, _ := newTracker(t)
	require.NoError(t, tr.Count(t.Context(), "stranger", []*nodev1.Reading{reading("running", time.Second)}))
	assertCounted(t, tr, 0)
	require.NoError(t, tr.Count(t.Context(), node, []*nodev1.Reading{reading("running", time.Hour), reading("recovered-elsewhere", time.Hour)}))
	assertCounted(t, tr, time.Hour.Seconds())
}

func TestALongGapIsSpreadOverItsHoursAndDays(t *testing.T) {
	tr, _ := newTracker(t)
	midnight := time.Date(2030, 2, 1, 0, 0, 0, 0, time.UTC)
	now := midnight.Add(15 * time.Minute)
	require.NoError(t, tr.count(t.Context(), org, node, []*nodev1.Reading{reading("running", 105*time.Minute)}, now))
	minutes := func(calendar usagestore.Calendar, start time.Time) (list []int) {
		periods, err := tr.store.Usage(t.Context(), org, calendar, start, now)
		require.NoError(t, err)
		for _, one := range periods {
			list = append(list, int(one.GetMemoryByteSeconds()/memory/60+0.5))
		}
		return list
	}
	assert.Equal(t, []int{30, 60, 15}, minutes(usagestore.Hours, midnight.AddDate(0, 0, -3)))
	assert.Equal(t, []int{60, 15}, minutes(usagestore.Hours, midnight.Add(-time.Minute)))
	assert.Equal(t, []int{90, 15}, minutes(usagestore.Days, midnight.AddDate(0, 0, -3)))
}

func TestAnOlderStorageCountIsIgnored(t *testing.T) {
	tr, _ := newTracker(t)
	require.NoError(t, tr.store.SetStored(t.Context(), org, 7, time.Now(), time.Now()))
	require.NoError(t, tr.store.SetStored(t.Context(), org, 9, time.Now().Add(-time.Minute), time.Now()))
	total, err := tr.store.TotalUsage(t.Context(), org)
	require.NoError(t, err)
	assert.EqualValues(t, 7, total.GetStoredBytes())
}

func TestStoredBytesAreListedForThePeriodsBetweenChanges(t *testing.T) {
	tr, _ := newTracker(t)
	start := time.Date(2030, 1, 31, 22, 30, 0, 0, time.UTC)
	hour := func(n int) time.Time { return start.Add(time.Duration(n) * time.Hour) }
	set := func(n int, bytes uint64) {
		require.NoError(t, tr.store.SetStored(t.Context(), org, bytes, hour(n), hour(n)))
	}
	list := func(calendar usagestore.Calendar, from, to int) (bytes []uint64) {
		periods, err := tr.store.Usage(t.Context(), org, calendar, hour(from), hour(to))
		require.NoError(t, err)
		for _, period := range periods {
			bytes = append(bytes, period.GetStoredBytes())
		}
		return bytes
	}
	set(0, 7)
	assert.Equal(t, []uint64{7, 7}, list(usagestore.Hours, -3, 1))
	assert.Equal(t, []uint64{7, 7}, list(usagestore.Hours, 50, 51))

	set(100, 9)
	set(102, 0)
	assert.Equal(t, []uint64{7, 7}, list(usagestore.Hours, 50, 51))
	assert.Equal(t, []uint64{7, 9, 9}, list(usagestore.Hours, 99, 110))
	assert.Equal(t, []uint64{7, 7}, list(usagestore.Days, 60, 200))
}

func TestACensusIsWrittenOnlyForOrganisationsThatChanged(t *testing.T) {
	tr, redis := newTracker(t)
	go tr.store.Listen(t.Context())
	require.NoError(t, tr.store.EnsureOrganisation(t.Context(), org))
	record := func() error {
		return tr.recordStored(t.Context(), &snapshotterv1.GetStoredBytesResponse{Time: timestamppb.Now(), Bytes: map[string]uint64{org: 7}})
	}
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		require.NoError(c, record())
		assert.EqualValues(c, 7, maps.Collect(tr.totals.All())[org].Usage.GetStoredBytes())
	}, 30*time.Second, 20*time.Millisecond)

	redis.Kill()
	assert.NoError(t, record())
}
