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

// Organisations lists the names of the organisations. Those that were deleted are among
// them, since their snapshots may yet have to be removed.
func (s *Store) Organisations(ctx context.Context) ([]string, error) {
	orgs, err := s.db.Members(ctx, database.GlobalKey("organisations"))
	slices.Sort(orgs)
	return orgs, err
}

// Enrol puts a name among Organisations. It must come before the organisation's record.
func (s *Store) Enrol(ctx context.Context, org string) error {
	return database.Try(ctx, func() error { return s.db.Redis.SAdd(ctx, database.GlobalKey("organisations"), org).Err() })
}

// EnsureOrganisation makes an organisation without limits, unless it is there.
func (s *Store) EnsureOrganisation(ctx context.Context, org string) error {
	if err := s.Enrol(ctx, org); err != nil {
		return err
	}
	r := &recordv1.Organisation{Organisation: &coppicev1.Organisation{Name: org, CreateTime: timestamppb.Now()}}
	return s.db.Claim(ctx, database.OrgKey(org, "organisation"), "record", r)
}

// Organisation reads an organisation's record, which is nil if it never had one.
func (s *Store) Organisation(ctx context.Context, org string) (*recordv1.Organisation, error) {
	r := &recordv1.Organisation{}
	if found, err := s.read(ctx, database.OrgKey(org, "organisation"), "record", r); !found || err != nil {
		return nil, err
	}
	return r, nil
}

// PutOrganisation writes r in place of old, which is nil for a new organisation.
func (t *Txn) PutOrganisation(old, r *recordv1.Organisation) {
	var was []byte
	if old != nil {
		was = t.db.Encode(old)
	}
	t.db.Guard(t.db.Key("organisation"), "record", string(was))
	t.db.Do("HSET", t.db.Key("organisation"), "record", t.db.Encode(r))
	t.limit("", r.GetOrganisation().GetQuota())
}

// OrganisationOf finds whose a session is, which is empty if it is nobody's.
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
		// Once it is found, it does not matter if other organisations' shards are unreachable.
		if i := slices.IndexFunc(replies, func(reply redis.Cmder) bool { return reply.(*redis.IntCmd).Val() > 0 }); i >= 0 {
			return orgs[i], nil
		}
		return "", err
	})
}

// Projects reads an organisation's projects, by name.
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
	t.limit(project.GetName(), project.GetQuota())
}

// DeleteProject removes a project that has no sessions, or else has the commit conflict.
func (t *Txn) DeleteProject(name string) {
	t.requireEmpty(name)
	t.db.Do("HDEL", t.db.Key("projects"), name)
	t.limit(name, nil)
}

// Users reads an organisation's users, by name.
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

// readAll decodes a hash's values, in the order of their fields.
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
