package store

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/ids"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store/timeindex"
)

// ListSessions returns a page of sessions, and the token of the next.
func (s *Store) ListSessions(ctx context.Context, org string, query *coppicev1.ListSessionsRequest, size int) ([]*coppicev1.Session, string, error) {
	index := database.OrgKey(org, "sessions")
	if labels := query.GetLabels(); len(labels) > 0 {
		name := slices.Min(slices.Collect(maps.Keys(labels)))
		index = labelIndex(org, name, labels[name])
	}
	// A page token is a position in the index, so a shared index would reveal another project's
	// sessions.
	if project := query.GetProject(); project != "" {
		index = projectIndex(org, project)
	} else if parent := query.GetParentSessionId(); parent != "" {
		if !ids.Session.Is(parent) {
			return nil, "", status.Error(codes.InvalidArgument, "parent_session_id is not a session's id")
		}
		index = database.OrgKey(org, "forks", parent)
	}
	read := func(ids []string) (map[string]*Session, error) { return s.Sessions(ctx, org, ids) }
	found, token, err := listPage(ctx, s, index, query.GetPageToken(), size, read, func(session *Session) bool { return session.Matches(query) })
	page := make([]*coppicev1.Session, len(found))
	for i, session := range found {
		page[i] = session.Session
	}
	return page, token, err
}

// ListAllSessions is ListSessions for one organisation after another. Its page token is an
// organisation's name, a space, and that organisation's own page token.
//
// A page spans organisations, because each call reads the list of them all.
func (s *Store) ListAllSessions(ctx context.Context, query *coppicev1.ListSessionsRequest, size int) (page []*coppicev1.Session, _ string, _ error) {
	orgs, err := s.Organisations(ctx)
	if err != nil {
		return nil, "", err
	}
	first, token, _ := strings.Cut(query.GetPageToken(), " ")
	start, _ := slices.BinarySearch(orgs, first)
	query, bytes := proto.CloneOf(query), 0
	query.PageToken = token
	for _, org := range orgs[start:] {
		if len(page) == size {
			return page, org, nil
		}
		found, next, err := s.ListSessions(ctx, org, query, size-len(page))
		for _, session := range found {
			bytes += proto.Size(session)
		}
		if len(page) > 0 && (err != nil || bytes > timeindex.MaxPageBytes) {
			return page, org, nil //nolint:nilerr // The next page starts with this organisation, and reports any error.
		}
		if err != nil {
			return nil, "", err
		}
		if page, query.PageToken = append(page, found...), ""; next != "" {
			return page, org + " " + next, nil
		}
	}
	return page, "", nil
}

// listPage reads the records of an index that come after a token, and returns the next token.
func listPage[Item proto.Message](ctx context.Context, s *Store, index, token string, size int,
	read func(ids []string) (map[string]Item, error), wanted func(Item) bool,
) (page []Item, _ string, _ error) {
	for scanned, bytes := 0, 0; scanned < timeindex.MaxScanned; {
		batch := max(size+1, 100)
		members, err := timeindex.Before(ctx, s.db, index, token, batch)
		if err != nil {
			return nil, "", err
		}
		list := make([]string, len(members))
		for i, member := range members {
			list[i] = timeindex.ID(member)
		}
		found, err := read(list)
		if err != nil {
			return nil, "", err
		}
		for i, id := range list {
			if item, ok := found[id]; ok && wanted(item) {
				if bytes += proto.Size(item); len(page) == size || bytes > timeindex.MaxPageBytes {
					return page, token, nil
				}
				page = append(page, item)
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

// indexedIDs lists all the ids in one of an organisation's indexes, oldest first.
func (s *Store) indexedIDs(ctx context.Context, org, index string) ([]string, error) {
	members, err := database.Get(ctx, func() ([]string, error) { return s.db.Redis.ZRange(ctx, database.OrgKey(org, index), 0, -1).Result() })
	for i, member := range members {
		members[i] = timeindex.ID(member)
	}
	return members, err
}

// Matches reports whether the session passes a list's filters.
func (s *Session) Matches(query *coppicev1.ListSessionsRequest) bool {
	return hasLabels(s.GetLabels(), query.GetLabels()) && (len(query.GetStates()) == 0 || slices.Contains(query.GetStates(), s.GetState())) &&
		cmp.Or(query.GetProject(), s.GetProject()) == s.GetProject() && cmp.Or(query.GetParentSessionId(), s.GetParentSessionId()) == s.GetParentSessionId()
}

func hasLabels(labels, wanted map[string]string) bool {
	for name, want := range wanted {
		if value, ok := labels[name]; !ok || value != want {
			return false
		}
	}
	return true
}

// HasForks reports whether any session that was forked from a snapshot still exists.
func (s *Store) HasForks(ctx context.Context, org, snapshotID string) (bool, error) {
	count, err := database.Get(ctx, func() (int64, error) {
		return s.db.Redis.Exists(ctx, database.OrgKey(org, "forks", snapshotID)).Result()
	})
	return count > 0, err
}

// Relabel replaces a stored session's labels. PutSession must follow.
func (t *Txn) Relabel(session *Session, labels map[string]string) {
	t.unindex(session)
	session.Labels = labels
	t.index(session)
}

func (t *Txn) index(session *Session) {
	for _, index := range t.indexes(session) {
		t.db.Do("ZADD", index, 0, timeindex.Member(session.GetCreateTime().AsTime(), session.GetId()))
	}
}

func (t *Txn) unindex(session *Session) {
	for _, index := range t.indexes(session) {
		t.db.Do("ZREM", index, timeindex.Member(session.GetCreateTime().AsTime(), session.GetId()))
	}
}

func (t *Txn) indexes(session *Session) []string {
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
