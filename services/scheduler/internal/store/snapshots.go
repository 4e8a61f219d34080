package store

import (
	"context"
	"math"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/record"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/store/timeindex"
)

// Snapshot finds one of a session's snapshots by id or name.
func (s *Store) Snapshot(ctx context.Context, session *Session, idOrName string) (*recordv1.Snapshot, error) {
	org, id := session.GetOrganisation(), idOrName
	if !ids.Snapshot.Is(id) {
		var err error
		if id, err = s.db.Field(ctx, database.OrgKey(org, "snapshot-names", session.GetId()), idOrName); err != nil {
			return nil, err
		}
	}
	snapshot := &recordv1.Snapshot{}
	found, err := s.read(ctx, database.OrgKey(org, "snapshots", session.GetId()), id, snapshot)
	if err == nil && !found {
		err = status.Errorf(codes.NotFound, "session %s has no snapshot %.80q: list its snapshots to see their ids and names", session.GetId(), idOrName)
	}
	if err != nil {
		return nil, err
	}
	return snapshot, nil
}

// SnapshotOf finds a snapshot of any session or template.
func (s *Store) SnapshotOf(ctx context.Context, ref *nodev1.SnapshotRef) (*recordv1.Snapshot, error) {
	snapshot, err := s.Snapshot(ctx, &Session{Session: &coppicev1.Session{Organisation: ref.GetOrganisation(), Id: ref.GetSessionId()}}, ref.GetSnapshotId())
	if status.Code(err) == codes.NotFound {
		if snapshot, err := s.templateSnapshot(ctx, ref); snapshot != nil || err != nil {
			return snapshot, err
		}
	}
	return snapshot, err
}

// History returns all of a session's snapshots, newest first.
func (s *Store) History(ctx context.Context, session *Session) (retention.History, error) {
	history, _, err := s.ListSnapshots(ctx, session, "", math.MaxInt32)
	return history, err
}

// CountSnapshots returns the number of a session's snapshots.
func (s *Store) CountSnapshots(ctx context.Context, session *Session) (int64, error) {
	return database.Get(ctx, func() (int64, error) {
		return s.db.Redis.HLen(ctx, database.OrgKey(session.GetOrganisation(), "snapshots", session.GetId())).Result()
	})
}

// ListSnapshots returns a page of a session's snapshots, and the token of the next.
func (s *Store) ListSnapshots(ctx context.Context, session *Session, token string, size int) ([]*recordv1.Snapshot, string, error) {
	org := session.GetOrganisation()
	members, err := timeindex.Before(ctx, s.db, database.OrgKey(org, "snapshot-order", session.GetId()), token, size+1)
	if err != nil || len(members) == 0 {
		return nil, "", err
	}
	if token = ""; len(members) > size {
		members, token = members[:size], members[size-1]
	}
	for i, member := range members {
		members[i] = timeindex.ID(member)
	}
	values, err := s.db.Fields(ctx, database.OrgKey(org, "snapshots", session.GetId()), members...)
	var page []*recordv1.Snapshot
	for _, data := range values {
		if data != "" && err == nil {
			page = append(page, &recordv1.Snapshot{})
			err = record.Unmarshal([]byte(data), page[len(page)-1])
		}
	}
	return page, token, err
}

// PutSnapshot writes a snapshot's record. The transaction must write the session too, because the
// session's revision guards all its snapshots.
func (t *Txn) PutSnapshot(r *recordv1.Snapshot) {
	snapshot, session := r.GetSnapshot(), r.GetSnapshot().GetSessionId()
	t.db.Do("HSET", t.db.Key("snapshots", session), snapshot.GetId(), t.db.Encode(r))
	t.db.Do("ZADD", t.db.Key("snapshot-order", session), 0, timeindex.Member(snapshot.GetCreateTime().AsTime(), snapshot.GetId()))
	if snapshot.GetName() != "" {
		t.db.Do("HSET", t.db.Key("snapshot-names", session), snapshot.GetName(), snapshot.GetId())
	}
	if retention.Stored(r) {
		t.MarkBucketRecordStale(session)
	}
}

// DeleteSnapshot removes a snapshot's record. The transaction must write the session too.
func (t *Txn) DeleteSnapshot(r *recordv1.Snapshot) {
	snapshot, session := r.GetSnapshot(), r.GetSnapshot().GetSessionId()
	t.db.Do("HDEL", t.db.Key("snapshots", session), snapshot.GetId())
	t.db.Do("ZREM", t.db.Key("snapshot-order", session), timeindex.Member(snapshot.GetCreateTime().AsTime(), snapshot.GetId()))
	if snapshot.GetName() != "" {
		t.db.Do("HDEL", t.db.Key("snapshot-names", session), snapshot.GetName())
	}
	if retention.Stored(r) {
		t.MarkBucketRecordStale(session)
	}
}
