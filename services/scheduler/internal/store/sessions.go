package store

import (
	"context"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/record"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store/policystore"
)

// Session is a session's record as it was read. Writing it back fails with ErrConflict if somebody
// else has written it in the meantime.
type Session struct {
	*coppicev1.Session
	Record *recordv1.Session
	// Policies is nil unless SessionWithPolicies has read them.
	Policies *policystore.Policies

	// The other fields describe the record as it is stored, so that a write can update its indexes.
	revision             string
	placedOn, strandedOn string
	storedSummary        recordSummary
	storedResources      *coppicev1.Resources
}

// NewSession wraps a record that is not stored yet.
func NewSession(r *recordv1.Session) *Session {
	if session := r.GetSession(); session != nil {
		// Records of earlier releases lack these copies.
		session.Workdir, session.CommandUser = r.GetTemplate().GetWorkdir(), r.GetTemplate().GetUser()
	}
	return &Session{Session: r.GetSession(), Record: r}
}

func (s *Session) markStored(revision string) {
	s.revision, s.placedOn, s.strandedOn, s.storedSummary = revision, s.placedNode(), s.strandedNode(), s.summary()
	s.storedResources = s.resourcesUsed()
}

// Sandbox identifies the session's current or last sandbox.
func (s *Session) Sandbox() *nodev1.SandboxRef {
	return &nodev1.SandboxRef{Organisation: s.GetOrganisation(), SessionId: s.GetId(), Generation: s.GetGeneration()}
}

// SnapshotRef identifies one of the session's snapshots.
func (s *Session) SnapshotRef(id string) *nodev1.SnapshotRef {
	return &nodev1.SnapshotRef{Organisation: s.GetOrganisation(), SessionId: s.GetId(), SnapshotId: id}
}

// placedNode returns the node of a running or paused session, and otherwise nothing.
func (s *Session) placedNode() string {
	if s.GetState() == coppicev1.SessionState_SESSION_STATE_RUNNING || s.GetState() == coppicev1.SessionState_SESSION_STATE_PAUSED {
		return s.GetNode()
	}
	return ""
}

// strandedNode returns the node that may still have a failed session's sandbox, if any.
func (s *Session) strandedNode() string {
	if s.Record.GetStranded() {
		return s.GetNode()
	}
	return ""
}

// Session finds a session by id or name.
func (s *Store) Session(ctx context.Context, org, idOrName string) (*Session, error) {
	return s.session(ctx, org, idOrName, nil)
}

// SessionWithPolicies is Session for a call that policies may judge. It saves most of them a round trip.
func (s *Store) SessionWithPolicies(ctx context.Context, org, idOrName string) (*Session, error) {
	return s.session(ctx, org, idOrName, &policystore.ReadAhead{})
}

func (s *Store) session(ctx context.Context, org, idOrName string, policies *policystore.ReadAhead) (*Session, error) {
	id := idOrName
	if !ids.Session.Is(id) {
		var err error
		if id, err = s.db.Field(ctx, database.OrgKey(org, "names"), idOrName); err != nil {
			return nil, err
		}
	}
	found, err := s.sessions(ctx, org, []string{id}, policies)
	if err != nil {
		return nil, err
	}
	if found[id] == nil {
		return nil, SessionNotFound(idOrName)
	}
	if policies != nil {
		found[id].Policies = policies.For(found[id].Session)
	}
	return found[id], nil
}

// SessionNotFound is the error for a session that does not exist, or that the caller may not see.
func SessionNotFound(idOrName string) error {
	return status.Errorf(codes.NotFound, "there is no session %.80q: list the sessions to see their ids and names", idOrName)
}

// Sessions reads sessions by id. The result leaves out those that do not exist.
func (s *Store) Sessions(ctx context.Context, org string, list []string) (map[string]*Session, error) {
	return s.sessions(ctx, org, list, nil)
}

func (s *Store) sessions(ctx context.Context, org string, list []string, policies *policystore.ReadAhead) (map[string]*Session, error) {
	replies := map[string]*redis.MapStringStringCmd{}
	err := database.Retry(ctx, func() error {
		_, err := s.db.Redis.Pipelined(ctx, func(pipe redis.Pipeliner) error {
			for _, id := range list {
				replies[id] = pipe.HGetAll(ctx, database.OrgKey(org, "session", id))
			}
			if policies != nil {
				policies.Queue(ctx, pipe, org)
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
		if isLegacyTemplate(r) {
			continue
		}
		found[id] = NewSession(r)
		found[id].markStored(reply.Val()["revision"])
	}
	return found, nil
}

// Pending lists the sessions that have an operation in progress.
func (s *Store) Pending(ctx context.Context, org string) ([]string, error) {
	return s.db.Members(ctx, database.OrgKey(org, "pending"))
}

// PlacedOn lists the sessions that are running or paused on a node.
func (s *Store) PlacedOn(ctx context.Context, org, node string) ([]string, error) {
	return s.db.Members(ctx, database.OrgKey(org, placedList, node))
}

// ExpectedOn lists the sessions that are running, paused or stranded on a node.
func (s *Store) ExpectedOn(ctx context.Context, org, node string) ([]string, error) {
	return database.Get(ctx, func() ([]string, error) {
		return s.db.Redis.SUnion(ctx, database.OrgKey(org, placedList, node), database.OrgKey(org, strandedList, node)).Result()
	})
}

// PutSession writes a session and updates its indexes and quota counters. The commit conflicts if
// the session has changed since it was read, or if it is new and its name is taken.
func (t *Txn) PutSession(session *Session) {
	id := session.GetId()
	session.UpdateTime = timestamppb.Now()
	session.Recovering = session.Record.GetRecovery() != nil || session.Record.GetOperation().GetKind() == recordv1.OperationKind_OPERATION_KIND_SALVAGE
	// The serial follows the clock, so that it keeps growing after Redis has lost some writes.
	session.Record.Serial = max(session.Record.GetSerial()+1, uint64(time.Now().UnixMicro()))
	session.Record.InBucket = session.Record.GetInBucket() || session.GetStoredSnapshotId() != ""
	if session.Record.GetInBucket() && session.summary() != session.storedSummary {
		t.MarkBucketRecordStale(id)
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
	t.indexDueTime(session)
	// The lease of a session that has been used never expires, so it is no work for anybody.
	t.indexLease(session, session.Record.GetLease() != nil && !session.Record.GetLease().GetUsed())
	t.noteQuotaChange(session, session.resourcesUsed())
	t.moveBetweenNodes(placedList, id, session.placedOn, session.placedNode())
	t.moveBetweenNodes(strandedList, id, session.strandedOn, session.strandedNode())
	t.db.Do("PUBLISH", t.db.Key("changes"), id)
}

// tombstoneTTL is how long a deleted session's events and tombstone are kept.
const tombstoneTTL = 24 * time.Hour

// DeleteSession removes a session and the records of its snapshots, and leaves a tombstone.
func (t *Txn) DeleteSession(session *Session) {
	id := session.GetId()
	t.db.Guard(t.db.Key("session", id), "revision", session.revision)
	for _, part := range []string{"session", "snapshots", "snapshot-names", "snapshot-order", "approved"} {
		t.db.Do("UNLINK", t.db.Key(part, id))
	}
	if session.GetName() != "" {
		t.db.Do("HDEL", t.db.Key("names"), session.GetName())
	}
	if session.Record.GetInBucket() {
		t.MarkBucketRecordStale(id)
	}
	t.unindex(session)
	t.indexLease(session, false)
	t.noteQuotaChange(session, nil)
	t.db.Do("SREM", t.db.Key("pending"), id)
	t.db.Do("ZREM", t.db.Key("due"), id)
	t.db.Do("EXPIRE", t.db.Key("events", id), int(tombstoneTTL.Seconds()))
	t.db.Do("HSET", t.db.Key("deleted", id), "deleted", "1")
	t.db.Do("EXPIRE", t.db.Key("deleted", id), int(tombstoneTTL.Seconds()))
	t.moveBetweenNodes(placedList, id, session.placedOn, "")
	t.moveBetweenNodes(strandedList, id, session.strandedOn, "")
	t.db.Do("PUBLISH", t.db.Key("changes"), id)
}

// RequireDeleted makes the commit conflict unless the session has a tombstone.
func (t *Txn) RequireDeleted(id string) { t.db.Guard(t.db.Key("deleted", id), "deleted", "1") }

// RequireUnchanged makes the commit conflict if a session has changed since it was read.
func (t *Txn) RequireUnchanged(session *Session) {
	t.db.Guard(t.db.Key("session", session.GetId()), "revision", session.revision)
}
