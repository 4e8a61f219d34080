package store

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/ids"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// list returns the ids on all pages.
func (f fixture) list(query *coppicev1.ListSessionsRequest, pageSize int) (found []string) {
	for {
		page, next, err := f.ListSessions(f.t.Context(), org, query, pageSize)
		require.NoError(f.t, err)
		require.LessOrEqual(f.t, len(page), pageSize)
		for _, session := range page {
			found = append(found, session.GetId())
		}
		if query.PageToken = next; next == "" {
			return found
		}
	}
}

func TestListsAreFilteredAndPagedNewestFirst(t *testing.T) {
	f, parent, snapshot := newFixture(t), ids.Session.New(), ids.Snapshot.New()
	var id []string
	for i, change := range []func(*Session){
		func(s *Session) { s.Labels = map[string]string{"a": "1", "b": "1"} },
		func(s *Session) { s.Labels, s.Project = map[string]string{"a": "1"}, "web" },
		func(s *Session) { s.Project, s.State = "web", suspended },
		func(s *Session) { s.ParentSessionId, s.ParentSnapshotId = parent, snapshot },
	} {
		id = append(id, f.put(newSession(change, func(s *Session) { s.CreateTime = &timestamppb.Timestamp{Seconds: int64(i)} })).GetId())
	}
	for _, c := range []struct {
		query *coppicev1.ListSessionsRequest
		want  []string
	}{
		{&coppicev1.ListSessionsRequest{}, []string{id[3], id[2], id[1], id[0]}},
		{&coppicev1.ListSessionsRequest{Labels: map[string]string{"a": "1"}}, []string{id[1], id[0]}},
		{&coppicev1.ListSessionsRequest{Labels: map[string]string{"a": "1", "b": "1"}}, id[:1]},
		{&coppicev1.ListSessionsRequest{Project: "web"}, []string{id[2], id[1]}},
		{&coppicev1.ListSessionsRequest{Project: "web", Labels: map[string]string{"a": "1"}}, id[1:2]},
		{&coppicev1.ListSessionsRequest{States: []coppicev1.SessionState{suspended}}, id[2:3]},
		{&coppicev1.ListSessionsRequest{ParentSessionId: parent}, id[3:]},
	} {
		assert.Equal(t, c.want, f.list(c.query, 1), "%v", c.query)
	}
	assert.True(t, must(f.HasForks(t.Context(), org, snapshot)))

	relabelled := f.get(id[0])
	f.commit(func(txn *Txn) {
		txn.Relabel(relabelled, map[string]string{"a": "2"})
		txn.PutSession(relabelled)
	})
	assert.Equal(t, id[:1], f.list(&coppicev1.ListSessionsRequest{Labels: map[string]string{"a": "2"}}, 1))
	assert.Equal(t, id[1:2], f.list(&coppicev1.ListSessionsRequest{Labels: map[string]string{"a": "1"}}, 1))

	_, _, err := f.ListSessions(t.Context(), org, &coppicev1.ListSessionsRequest{PageToken: "+"}, 1)
	assert.Equal(t, codes.InvalidArgument, status.Code(err))
}

func TestAListOfAllOrganisationsFillsItsPages(t *testing.T) {
	f := newFixture(t)
	for name, count := range map[string]int{"a": 1, "b": 0, "c": 1, "d": 4, "e": 1} {
		require.NoError(t, f.EnsureOrganisation(t.Context(), name))
		txn := f.Begin(name)
		for range count {
			txn.PutSession(newSession(func(s *Session) { s.Organisation = name }))
		}
		require.NoError(t, txn.Commit(t.Context()))
	}
	var pages []string
	seen := map[string]bool{}
	for query, more := new(coppicev1.ListSessionsRequest), true; more; more = query.PageToken != "" {
		page, next, err := f.ListAllSessions(t.Context(), query, 3)
		require.NoError(t, err)
		var owners string
		for _, session := range page {
			owners, seen[session.GetId()] = owners+session.GetOrganisation(), true
		}
		pages, query.PageToken = append(pages, owners), next
	}
	assert.Equal(t, []string{"acd", "ddd", "e"}, pages)
	assert.Len(t, seen, 7)
}

func newSnapshot(session *Session, name string, second int64) *recordv1.Snapshot {
	return &recordv1.Snapshot{Snapshot: &coppicev1.Snapshot{
		Id: ids.Snapshot.New(), SessionId: session.GetId(), Name: name, CreateTime: &timestamppb.Timestamp{Seconds: second},
	}}
}

func TestSnapshotsAreFoundByNameAndListedNewestFirst(t *testing.T) {
	f := newFixture(t)
	session := f.put(newSession())
	snapshots := []*recordv1.Snapshot{newSnapshot(session, "b", 2), newSnapshot(session, "a", 1), newSnapshot(session, "c", 3)}
	f.commit(func(txn *Txn) {
		for _, snapshot := range snapshots {
			txn.PutSnapshot(snapshot)
		}
	})
	var names string
	for token, more := "", true; more; more = token != "" {
		page, next, err := f.ListSnapshots(t.Context(), session, token, 2)
		require.NoError(t, err)
		for _, snapshot := range page {
			names += snapshot.GetSnapshot().GetName()
		}
		token = next
	}
	assert.Equal(t, "cba", names)
	assert.Equal(t, snapshots[0].GetSnapshot().GetId(), must(f.Snapshot(t.Context(), session, "b")).GetSnapshot().GetId())

	f.commit(func(txn *Txn) { txn.DeleteSnapshot(snapshots[0]) })
	_, err := f.Snapshot(t.Context(), session, "b")
	assert.Equal(t, codes.NotFound, status.Code(err))
	assert.Len(t, must(f.History(t.Context(), session)), 2)
}

func TestADeleteLeavesOnlyATombstone(t *testing.T) {
	f := newFixture(t)
	session := f.put(newSession(creating, func(s *Session) {
		s.Name, s.Project, s.Labels, s.DeleteTime = "box", "web", map[string]string{"a": "1"}, timestamppb.Now()
		s.ParentSessionId, s.ParentSnapshotId, s.Record.Lease = ids.Session.New(), ids.Snapshot.New(), &recordv1.Lease{}
	}))
	f.commit(func(txn *Txn) { txn.PutSnapshot(newSnapshot(session, "a", 1)) })
	assert.Equal(t, []string{session.GetId()}, must(f.DueSessionIDs(t.Context(), org, time.Now())))

	f.delete(session)
	// "hosts" records for ever which nodes the organisation has used.
	assert.Equal(t, []string{"deleted:" + session.GetId()}, slices.DeleteFunc(f.keys(org), func(key string) bool { return key == "hosts" }))
	assert.True(t, must(f.WasDeleted(t.Context(), org, "a", session.GetId())))
	assert.False(t, must(f.WasDeleted(t.Context(), org, "a", ids.Session.New())))
}

func TestABucketRecordThatChangesWhileItIsWrittenStaysStale(t *testing.T) {
	f := newFixture(t)
	session := f.put(newSession(func(s *Session) { s.StoredSnapshotId = "first" }))
	syncAndList := func(write func() error) []string {
		require.NoError(t, f.SyncBucketRecord(t.Context(), org, session.GetId(), write))
		return must(f.StaleBucketRecords(t.Context(), org))
	}
	assert.Equal(t, []string{session.GetId()}, syncAndList(func() error {
		session.StoredSnapshotId = "second"
		return f.tryPut(session)
	}))
	assert.Empty(t, syncAndList(func() error { return nil }))
}
