package store

import (
	"context"
	"maps"
	"slices"

	"github.com/redis/go-redis/v9"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/record"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

var organisationsKey = database.GlobalKey("organisations")

// Organisations lists the names of all organisations. It includes deleted ones, whose snapshots
// may still have to be removed.
func (s *Store) Organisations(ctx context.Context) ([]string, error) {
	orgs, err := s.db.Members(ctx, organisationsKey)
	slices.Sort(orgs)
	return orgs, err
}

// CountOrganisations returns the length of Organisations.
func (s *Store) CountOrganisations(ctx context.Context) (int64, error) {
	return database.Get(ctx, func() (int64, error) { return s.db.Redis.SCard(ctx, organisationsKey).Result() })
}

// RegisterOrganisation adds a name to Organisations. Call it before the organisation's record is
// written.
func (s *Store) RegisterOrganisation(ctx context.Context, org string) error {
	return database.Retry(ctx, func() error { return s.db.Redis.SAdd(ctx, organisationsKey, org).Err() })
}

// EnsureOrganisation creates an organisation without quotas, unless it exists.
func (s *Store) EnsureOrganisation(ctx context.Context, org string) error {
	if err := s.RegisterOrganisation(ctx, org); err != nil {
		return err
	}
	r := &recordv1.Organisation{Organisation: &coppicev1.Organisation{Name: org, CreateTime: timestamppb.Now()}}
	return s.db.GetOrCreate(ctx, database.OrgKey(org, "organisation"), "record", r)
}

// Organisation reads an organisation's record, which is nil if it never had one.
func (s *Store) Organisation(ctx context.Context, org string) (*recordv1.Organisation, error) {
	r := &recordv1.Organisation{}
	if found, err := s.read(ctx, database.OrgKey(org, "organisation"), "record", r); !found || err != nil {
		return nil, err
	}
	return r, nil
}

// PutOrganisation replaces the record old, which is nil for a new organisation, with r.
func (t *Txn) PutOrganisation(old, r *recordv1.Organisation) {
	var was []byte
	if old != nil {
		was = t.db.Encode(old)
	}
	t.db.Guard(t.db.Key("organisation"), "record", string(was))
	t.db.Do("HSET", t.db.Key("organisation"), "record", t.db.Encode(r))
	t.setQuota("", r.GetOrganisation().GetQuota())
}

// OrganisationOf returns the organisation that has a session, or nothing if none has.
func (s *Store) OrganisationOf(ctx context.Context, sessionID string) (string, error) {
	orgs, err := s.Organisations(ctx)
	if err != nil {
		return "", err
	}
	return database.Get(ctx, func() (string, error) {
		replies, err := s.db.Redis.Pipelined(ctx, func(pipe redis.Pipeliner) error {
			for _, org := range orgs {
				pipe.Exists(ctx, database.OrgKey(org, "session", sessionID))
			}
			return nil
		})
		// If the session was found, it does not matter that other organisations' shards are
		// unreachable.
		if i := slices.IndexFunc(replies, func(reply redis.Cmder) bool { return reply.(*redis.IntCmd).Val() > 0 }); i >= 0 {
			return orgs[i], nil
		}
		return "", err
	})
}

// Projects reads an organisation's projects, sorted by name.
func (s *Store) Projects(ctx context.Context, org string) ([]*coppicev1.Project, error) {
	return readAll(ctx, s, database.OrgKey(org, "projects"), func(data []byte) (*coppicev1.Project, error) {
		r := &recordv1.Project{}
		err := record.Unmarshal(data, r)
		return r.GetProject(), err
	})
}

// PutProject writes a project.
func (t *Txn) PutProject(project *coppicev1.Project) {
	t.db.Do("HSET", t.db.Key("projects"), project.GetName(), t.db.Encode(&recordv1.Project{Project: project}))
	t.setQuota(project.GetName(), project.GetQuota())
}

// DeleteProject removes a project. The commit conflicts if the project has sessions or templates.
func (t *Txn) DeleteProject(name string) {
	t.requireEmpty(name)
	t.db.Do("HDEL", t.db.Key("projects"), name)
	t.setQuota(name, nil)
}

// Users reads an organisation's users, sorted by name.
func (s *Store) Users(ctx context.Context, org string) ([]*coppicev1.User, error) {
	return readAll(ctx, s, database.OrgKey(org, "users"), func(data []byte) (*coppicev1.User, error) {
		r := &recordv1.User{}
		err := record.Unmarshal(data, r)
		return r.GetUser(), err
	})
}

// PutUser writes a user.
func (t *Txn) PutUser(user *coppicev1.User) {
	t.db.Do("HSET", t.db.Key("users"), user.GetName(), t.db.Encode(&recordv1.User{User: user}))
}

// DeleteUser removes a user.
func (t *Txn) DeleteUser(name string) { t.db.Do("HDEL", t.db.Key("users"), name) }

// readAll decodes all values of a hash, sorted by field.
func readAll[Item any](ctx context.Context, s *Store, key string, decode func([]byte) (Item, error)) (items []Item, _ error) {
	fields, err := database.Get(ctx, func() (map[string]string, error) { return s.db.Redis.HGetAll(ctx, key).Result() })
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		item, err := decode([]byte(fields[name]))
		if err != nil {
			return nil, err
		}
		items = append(items, item)
	}
	return items, err
}
