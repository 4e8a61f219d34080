package store

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/record"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// maxScanned bounds the work of one page of a filtered list.
	maxScanned = 2000
	// maxPageBytes keeps a page within gRPC's default limit on a message.
	maxPageBytes = 3 << 20
)

// Session is a session's record as it was read. Writing it back fails with
// ErrConflict if another has written it since.
type Session struct {
	*coppicev1.Session
	Record *recordv1.Session

	revision             string
	placedOn, strandedOn string
	was                  gist
	knownAs              []string
	took                 *coppicev1.Resources
}

// NewSession wraps a record that is not stored yet.
func NewSession(r *recordv1.Session) *Session {
	return &Session{Session: r.GetSession(), Record: r}
}

func (s *Session) storedAs(revision string) {
	s.revision, s.placedOn, s.strandedOn, s.was, s.knownAs = revision, s.placement(), s.stranding(), s.gist(), s.handles()
	s.took = s.takes()
}

// Sandbox names the session's present or last sandbox.
func (s *Session) Sandbox() *nodev1.SandboxRef {
	return &nodev1.SandboxRef{Organisation: s.GetOrganisation(), SessionId: s.GetId(), Generation: s.GetGeneration()}
}

// SnapshotRef names one of the session's snapshots.
func (s *Session) SnapshotRef(id string) *nodev1.SnapshotRef {
	return &nodev1.SnapshotRef{Organisation: s.GetOrganisation(), SessionId: s.GetId(), SnapshotId: id}
}

// placement is the node that the session counts on having its sandbox, if any.
func (s *Session) placement() string {
	if s.GetState() == coppicev1.SessionState_SESSION_STATE_RUNNING || s.GetState() == coppicev1.SessionState_SESSION_STATE_PAUSED {
		return s.GetNode()
	}
	return ""
}

// stranding is the node that may still have the sandbox of a session that has failed, if any.
func (s *Session) stranding() string {
	if s.Record.GetStranded() {
		return s.GetNode()
	}
	return ""
}

// Session finds a session by id or name.
func (s *Store) Session(ctx context.Context, org, idOrName string) (*Session, error) {
	id := idOrName
	if !ids.Session.Is(id) {
		var err error
		if id, err = s.db.Field(ctx, database.OrgKey(org, "names"), idOrName); err != nil {
			return nil, err
		}
	}
	found, err := s.Sessions(ctx, org, []string{id})
	if err != nil {
		return nil, err
	}
	if found[id] == nil {
		return nil, NoSession(idOrName)
	}
	return observed(ctx, found[id]), nil
}

// NoSession is the answer for one that is absent, and so for one that a caller may not see.
func NoSession(idOrName string) error {
	return status.Errorf(codes.NotFound, "there is no session %.80q: list the sessions to see their ids and names", idOrName)
}

// Sessions reads those of the sessions that exist, by id.
func (s *Store) Sessions(ctx context.Context, org string, list []string) (map[string]*Session, error) {
	replies := map[string]*redis.MapStringStringCmd{}
	err := database.Try(ctx, func() error {
		_, err := s.db.Redis.Pipelined(ctx, func(pipe redis.Pipeliner) error {
			for _, id := range list {
				replies[id] = pipe.HGetAll(ctx, database.OrgKey(org, "session", id))
			}
			return nil
		})
		return err
	})
	if err != nil {
		return nil, err
	}
	found := map[string]*Session{}
	for id, reply := range replies {
		if len(reply.Val()) == 0 {
			continue
		}
		r := &recordv1.Session{}
		if err := record.Unmarshal([]byte(reply.Val()["record"]), r); err != nil {
			return nil, err
		}
		found[id] = NewSession(r)
		found[id].storedAs(reply.Val()["revision"])
	}
	return found, nil
}

// ListSessions returns a page of sessions, and the token of the next.
func (s *Store) ListSessions(ctx context.Context, org string, query *coppicev1.ListSessionsRequest, size int) ([]*coppicev1.Session, string, error) {
	index := database.OrgKey(org, "sessions")
	if labels := query.GetLabels(); len(labels) > 0 {
		name := slices.Min(slices.Collect(maps.Keys(labels)))
		index = labelIndex(org, name, labels[name])
	}
	// A page's token is a place in the index, and must not tell of another project's sessions.
	if project := query.GetProject(); project != "" {
		index = projectIndex(org, project)
	} else if parent := query.GetParentSessionId(); parent != "" {
		if !ids.Session.Is(parent) {
			return nil, "", status.Error(codes.InvalidArgument, "parent_session_id is not a session's id")
		}
		index = database.OrgKey(org, "forks", parent)
	}
	found, token, err := s.page(ctx, org, index, query.GetPageToken(), size, func(session *Session) bool { return session.Matches(query) })
	page := make([]*coppicev1.Session, len(found))
	for i, session := range found {
		page[i] = session.Session
	}
	return page, token, err
}

// page reads on in an index of sessions from a token, and returns the next.
func (s *Store) page(ctx context.Context, org, index, token string, size int, wanted func(*Session) bool) (page []*Session, _ string, _ error) {
	for scanned, bytes := 0, 0; scanned < maxScanned; {
		batch := max(size+1, 100)
		members, err := s.before(ctx, index, token, batch)
		if err != nil {
			return nil, "", err
		}
		list := make([]string, len(members))
		for i, member := range members {
			list[i] = indexedID(member)
		}
		found, err := s.Sessions(ctx, org, list)
		if err != nil {
			return nil, "", err
		}
		for i, id := range list {
			if session := found[id]; session != nil && wanted(session) {
				if bytes += proto.Size(session.Record); len(page) == size || bytes > maxPageBytes {
					return page, token, nil
				}
				page = append(page, session)
			}
			token = members[i]
		}
		if len(members) < batch {
			return page, "", nil
		}
		scanned += batch
	}
	return page, token, nil
}

// Matches reports whether the session passes a list's filters.
func (s *Session) Matches(query *coppicev1.ListSessionsRequest) bool {
	return hasLabels(s, query.GetLabels()) && (len(query.GetStates()) == 0 || slices.Contains(query.GetStates(), s.GetState())) &&
		cmp.Or(query.GetProject(), s.GetProject()) == s.GetProject() && cmp.Or(query.GetParentSessionId(), s.GetParentSessionId()) == s.GetParentSessionId()
}

func hasLabels(session *Session, labels map[string]string) bool {
	for name, wanted := range labels {
		if value, ok := session.GetLabels()[name]; !ok || value != wanted {
			return false
		}
	}
	return true
}

// HasForks reports whether a session that was forked from a snapshot still exists.
func (s *Store) HasForks(ctx context.Context, org, snapshotID string) (bool, error) {
	count, err := database.Get(ctx, func() (int64, error) {
		return s.db.Redis.Exists(ctx, database.OrgKey(org, "forks", snapshotID)).Result()
	})
	return count > 0, err
}

// Pending lists the sessions that have an operation in progress.
func (s *Store) Pending(ctx context.Context, org string) ([]string, error) {
	return s.db.Members(ctx, database.OrgKey(org, "pending"))
}

// PlacedOn lists the sessions that run or are paused on a node.
func (s *Store) PlacedOn(ctx context.Context, org, node string) ([]string, error) {
	return s.db.Members(ctx, database.OrgKey(org, "placed", node))
}

// ExpectedOn lists those, and the sessions that are stranded there.
func (s *Store) ExpectedOn(ctx context.Context, org, node string) ([]string, error) {
	return database.Get(ctx, func() ([]string, error) {
		return s.db.Redis.SUnion(ctx, database.OrgKey(org, "placed", node), database.OrgKey(org, "stranded", node)).Result()
	})
}

// PutSession writes a session. A new one's name must be free.
func (t *Txn) PutSession(session *Session) {
	id := session.GetId()
	session.UpdateTime = timestamppb.Now()
	// By the clock, so that it goes on growing after Redis has lost some writes.
	session.Record.Serial = max(session.Record.GetSerial()+1, uint64(time.Now().UnixMicro()))
	session.Record.Filed = session.Record.GetFiled() || session.GetStoredSnapshotId() != ""
	if session.Record.GetFiled() && session.gist() != session.was {
		t.markUnfiled(id)
	}
	if start := session.Record.GetOperation().GetStart(); start != nil {
		t.db.Do("SADD", t.db.Key("hosts"), start.GetNode())
	}
	t.db.Guard(t.db.Key("session", id), "revision", session.revision)
	t.db.Do("HSET", t.db.Key("session", id), "revision", t.id, "record", t.db.Encode(session.Record))
	t.written = append(t.written, session)

	if session.revision == "" {
		if session.GetName() != "" {
			t.db.Guard(t.db.Key("names"), session.GetName(), "")
			t.db.Do("HSET", t.db.Key("names"), session.GetName(), id)
		}
		t.index(session)
	}
	if session.Record.GetOperation() != nil {
		t.db.Do("SADD", t.db.Key("pending"), id)
	} else {
		t.db.Do("SREM", t.db.Key("pending"), id)
	}
	t.plan(session)
	t.tally(session, session.takes())
	t.rename(session, session.handles())
	t.place(session, session.placement(), session.stranding())
}

// Relabel gives a stored session other labels. PutSession must follow.
func (t *Txn) Relabel(session *Session, labels map[string]string) {
	t.unindex(session)
	session.Labels = labels
	t.index(session)
}

// DeleteSession removes a session and its snapshots' records.
func (t *Txn) DeleteSession(session *Session) {
	id := session.GetId()
	t.db.Guard(t.db.Key("session", id), "revision", session.revision)
	for _, part := range []string{"session", "snapshots", "snapshot-names", "snapshot-order", "approved"} {
		t.db.Do("UNLINK", t.db.Key(part, id))
	}
	if session.GetName() != "" {
		t.db.Do("HDEL", t.db.Key("names"), session.GetName())
	}
	if session.Record.GetFiled() {
		t.markUnfiled(id)
	}
	t.unindex(session)
	t.tally(session, nil)
	t.rename(session, nil)
	t.db.Do("SREM", t.db.Key("pending"), id)
	t.db.Do("ZREM", t.db.Key("due"), id)
	t.db.Do("EXPIRE", t.db.Key("events", id), int(deletedEventsKept.Seconds()))
	t.place(session, "", "")
}

func (t *Txn) place(session *Session, placed, stranded string) {
	move := func(list, from, to string) {
		if from != to && from != "" {
			t.db.Do("SREM", t.db.Key(list, from), session.GetId())
		}
		if from != to && to != "" {
			t.db.Do("SADD", t.db.Key(list, to), session.GetId())
		}
	}
	move("placed", session.placedOn, placed)
	move("stranded", session.strandedOn, stranded)
	t.db.Do("PUBLISH", t.db.Key("changes"), session.GetId())
}

func (t *Txn) index(session *Session) {
	for _, index := range t.indexes(session) {
		t.db.Do("ZADD", index, 0, indexMember(session.GetCreateTime().AsTime(), session.GetId()))
	}
}

func (t *Txn) unindex(session *Session) {
	for _, index := range t.indexes(session) {
		t.db.Do("ZREM", index, indexMember(session.GetCreateTime().AsTime(), session.GetId()))
	}
}

func (t *Txn) indexes(session *Session) []string {
	if session.IsKeeper() {
		return []string{t.db.Key("keepers")}
	}
	list := []string{t.db.Key("sessions")}
	if parent := session.GetParentSessionId(); parent != "" {
		list = append(list, t.db.Key("forks", parent), t.db.Key("forks", session.GetParentSnapshotId()))
	}
	if session.GetProject() != "" {
		list = append(list, projectIndex(t.org, session.GetProject()))
	}
	for name, value := range session.GetLabels() {
		list = append(list, labelIndex(t.org, name, value))
	}
	return list
}

func projectIndex(org, project string) string {
	return database.OrgKey(org, "project", fmt.Sprintf("%x", sha256.Sum256([]byte(project))))
}

func labelIndex(org, name, value string) string {
	return database.OrgKey(org, "label", fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%q=%q", name, value))))
}
