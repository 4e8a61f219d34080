package store

import (
	"context"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/database"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// An organisation's template is kept by a suspended session that no caller sees. So its
// snapshots are stored, lent, collected and recovered as any others are. A hash leads
// from each name, and from the digest, to that keeper.

// IsKeeper reports whether the session is there only to keep a template.
func (s *Session) IsKeeper() bool { return s.Record.GetKept() != nil }

// TemplateNames lists the names of the template that a session keeps.
func (s *Session) TemplateNames() []string { return s.Record.GetKept().GetNames() }

// handles is what a keeper is found by.
func (s *Session) handles() []string {
	if !s.Record.GetKept().GetPublished() {
		return nil
	}
	return append(slices.Clone(s.TemplateNames()), s.GetTemplateDigest())
}

// Keeper finds the keeper of the template with a full name or a digest.
func (s *Store) Keeper(ctx context.Context, org, handle string) (*Session, error) {
	id, err := s.db.Field(ctx, database.OrgKey(org, "templates"), handle)
	if err != nil {
		return nil, err
	}
	found, err := s.Sessions(ctx, org, []string{id})
	if err == nil && found[id] == nil {
		err = status.Errorf(codes.NotFound, "there is no template %.200q: list the templates, or build it", strings.TrimSuffix(handle, ":latest"))
	}
	return found[id], err
}

// Tags lists the full names that begin with a bare one, which holds no pattern.
func (s *Store) Tags(ctx context.Context, org, name string) ([]string, error) {
	return database.Get(ctx, func() (names []string, _ error) {
		scan := s.db.Redis.HScan(ctx, database.OrgKey(org, "templates"), 0, name+":*", 1000).Iterator()
		for pair := range slices.Chunk(slices.Collect(scan.Vals(ctx)), 2) {
			names = append(names, pair[0])
		}
		return names, scan.Err()
	})
}

// ListKeepers returns a page of the keepers of named templates, and the token of the next.
func (s *Store) ListKeepers(ctx context.Context, org string, query *coppicev1.ListTemplatesRequest, size int) ([]*Session, string, error) {
	return s.page(ctx, org, database.OrgKey(org, "keepers"), query.GetPageToken(), size, func(keeper *Session) bool {
		return len(keeper.TemplateNames()) > 0 && hasLabels(keeper, query.GetLabels())
	})
}

// rename makes the hash say what a keeper says. A transaction writes the keeper that
// gives a name up before the one that takes it.
func (t *Txn) rename(keeper *Session, handles []string) {
	key := t.db.Key("templates")
	for _, handle := range keeper.knownAs {
		if !slices.Contains(handles, handle) {
			t.db.Do("HDEL", key, handle)
		}
	}
	for _, handle := range handles {
		t.db.Do("HSET", key, handle, keeper.GetId())
	}
}

// ExpectKeeper has the transaction fail unless a name or digest is still that keeper's,
// or nobody's if it is nil.
func (t *Txn) ExpectKeeper(handle string, keeper *Session) {
	var id string
	if keeper != nil {
		id = keeper.GetId()
	}
	t.db.Guard(t.db.Key("templates"), handle, id)
}
