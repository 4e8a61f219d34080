package store

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/workqueue"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
)

// awaitWork waits until the queues and indexes that list the organisation are exactly these.
func (f fixture) awaitWork(want ...string) {
	f.t.Helper()
	require.EventuallyWithT(f.t, func(c *assert.CollectT) {
		q := f.Queues
		lists := map[string][]string{
			"sandbox on a": q.Sandboxes.Organisations("a"), "sandbox on b": q.Sandboxes.Organisations("b"),
			"garbage on a": q.Garbage.Organisations("a"), "garbage in storage": q.Garbage.Organisations(InStorage),
		}
		for name, queue := range map[string]*workqueue.Queue{
			"operation": q.Operations, "lease": q.Leases, "deadline": q.Sessions, "bucket record": q.BucketRecords, "erasure": q.Erasures,
		} {
			lists[name] = must(queue.Due(f.t.Context()))
		}
		var found []string
		for name, orgs := range lists {
			if slices.Contains(orgs, org) {
				found = append(found, name)
			}
		}
		assert.ElementsMatch(c, want, found)
	}, 30*time.Second, 20*time.Millisecond)
}

func TestQueuesFollowAnotherSchedulersWrites(t *testing.T) {
	f := newFixture(t)
	other := f.another()
	go other.Listen(t.Context())
	require.NoError(t, f.EnsureOrganisation(t.Context(), org))

	session := f.put(newSession(creating, func(s *Session) {
		s.Record.Lease, s.DeleteTime = &recordv1.Lease{}, timestamppb.New(time.Now().Add(time.Hour))
	}))
	other.awaitWork("operation", "lease", "sandbox on a")

	session.Record.Operation, session.Record.Lease, session.Node = nil, nil, "b"
	session.DeleteTime, session.StoredSnapshotId = timestamppb.Now(), "stored"
	f.put(session)
	other.awaitWork("deadline", "bucket record", "sandbox on b")

	session.State, session.Record.Stranded, session.DeleteTime = failed, true, nil
	f.put(session)
	require.NoError(t, f.SyncBucketRecord(t.Context(), org, session.GetId(), func() error { return nil }))
	other.awaitWork("sandbox on b")

	old := must(f.Organisation(t.Context(), org))
	f.commit(func(txn *Txn) {
		txn.DeleteSession(session)
		txn.AddGarbage("a", session.SnapshotRef(""))
		txn.AddGarbage(InStorage, session.SnapshotRef(""))
		txn.PutOrganisation(old, &recordv1.Organisation{Deleted: true})
	})
	other.awaitWork("bucket record", "garbage on a", "garbage in storage", "erasure")

	away := errors.New("the node is away")
	require.ErrorIs(t, f.CollectGarbage(t.Context(), org, "a", func(*nodev1.SnapshotRef) error { return away }), away)
	require.NoError(t, f.CollectGarbage(t.Context(), org, InStorage, func(*nodev1.SnapshotRef) error { return nil }))
	other.awaitWork("bucket record", "garbage on a", "erasure")
}

func TestANodeStaysIndexedUntilItsLastSessionLeaves(t *testing.T) {
	f := newFixture(t)
	first, second := f.put(newSession()), f.put(newSession())
	assert.Equal(t, []string{org}, f.Queues.Sandboxes.Organisations("a"), "a scheduler's own writes are indexed at once")
	f.delete(first)
	assert.Equal(t, []string{"a"}, must(f.db.Members(t.Context(), nodesWith(org, placedList))))
	f.delete(second)
	assert.Empty(t, must(f.db.Members(t.Context(), nodesWith(org, placedList))))
}

// The keys are spelled out as release 1 wrote them, with no notice and no "nodes:" set.
func TestTheWorkOfTheLastReleaseIsIndexedAtStart(t *testing.T) {
	f := newFixture(t)
	for _, command := range [][]any{
		{"SADD", "coppice:organisations", org},
		{"SADD", "coppice:{acme}:pending", "ses1"},
		{"ZADD", "coppice:{acme}:leased", 0, "ses1"},
		{"ZADD", "coppice:{acme}:due", 1000, "ses1"},
		{"HSET", "coppice:{acme}:unfiled", "ses1", "mark"},
		{"SADD", "coppice:{acme}:placed:a", "ses1"},
		{"SADD", "coppice:{acme}:stranded:b", "ses2"},
		{"SADD", "coppice:{acme}:garbage:a", "record"},
		{"SADD", "coppice:{acme}:garbage:", "record"},
	} {
		require.NoError(t, f.db.Redis.Do(t.Context(), command...).Err())
	}
	go f.Listen(t.Context())
	f.awaitWork("operation", "lease", "deadline", "bucket record", "sandbox on a", "sandbox on b", "garbage on a", "garbage in storage")
	assert.Equal(t, []string{"a"}, must(f.NodesWithGarbage(t.Context(), org, []string{"a", "b"})))

	transactions := func() []string { return f.db.Redis.Keys(t.Context(), database.OrgKey(org, "txn", "*")).Val() }
	before := transactions()
	require.NoError(t, f.IndexNodes(t.Context()))
	assert.ElementsMatch(t, before, transactions(), "a second run writes nothing")
}
