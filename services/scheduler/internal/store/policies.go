package store

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/policy"
	"github.com/coppice/coppice/internal/record"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// These fields are in the same hash as an organisation's policies, so that one read returns
// everything that applies to a session. They cannot collide with a policy, whose name has no
// space.
const (
	// revisionField counts the changes to any of the policies.
	revisionField = "policies revision"
	ceilingField  = "the ceiling"
)

// Policy reads a policy.
func (s *Store) Policy(ctx context.Context, org, name string) (*coppicev1.Policy, error) {
	found, _, err := s.PolicyAndRevision(ctx, org, name)
	if err == nil && found == nil {
		err = status.Errorf(codes.NotFound, "there is no policy %.80q: set it first, list the policies to see their names, or use one of %s",
			name, strings.Join(slices.Sorted(maps.Keys(policy.Shipped())), ", "))
	}
	return found, err
}

// PolicyAndRevision reads a policy, which is nil if there is none, and the number of changes to
// any of the organisation's policies.
func (s *Store) PolicyAndRevision(ctx context.Context, org, name string) (*coppicev1.Policy, uint64, error) {
	found, err := s.policies(ctx, org, revisionField, name)
	return found.Own, found.Revision, err
}

// Policies are a session's own policy and its organisation's ceiling. Either may be nil.
type Policies struct {
	Own, Ceiling *coppicev1.Policy
	Revision     uint64
}

// PoliciesOver reads the policies that apply to a session.
func (s *Store) PoliciesOver(ctx context.Context, session *coppicev1.Session) (Policies, error) {
	return s.policies(ctx, session.GetOrganisation(), revisionField, session.GetEgress().GetPolicy(), ceilingField)
}

// Ceiling reads the policy that applies to all of an organisation's sessions, or nil if there is
// none.
func (s *Store) Ceiling(ctx context.Context, org string) (*coppicev1.Policy, error) {
	found, err := s.PoliciesOver(ctx, &coppicev1.Session{Organisation: org})
	return found.Ceiling, err
}

// policies reads these fields, in order: the revision, a policy's name and, optionally, the
// ceiling.
func (s *Store) policies(ctx context.Context, org string, fields ...string) (Policies, error) {
	values, err := database.Get(ctx, func() ([]any, error) {
		return s.db.Redis.HMGet(ctx, database.OrgKey(org, "policies"), fields...).Result()
	})
	if err != nil {
		return Policies{}, err
	}
	name, own, ceiling := fields[1], &recordv1.Policy{}, &recordv1.Policy{}
	if source := policy.Shipped()[name]; source != "" {
		own.Policy = &coppicev1.Policy{Name: name, Source: source}
	} else if data, ok := values[1].(string); ok && !strings.Contains(name, " ") {
		err = record.Unmarshal([]byte(data), own)
	}
	if data, ok := values[len(values)-1].(string); ok && len(values) > 2 {
		err = cmp.Or(err, record.Unmarshal([]byte(data), ceiling))
	}
	count, _ := values[0].(string)
	revision, _ := strconv.ParseUint(count, 10, 64)
	return Policies{own.GetPolicy(), ceiling.GetPolicy(), revision}, err
}

// PolicyNames returns up to count names that sort after a given one.
func (s *Store) PolicyNames(ctx context.Context, org, after string, count int) (names []string, err error) {
	err = database.Retry(ctx, func() error {
		names, err = s.db.Redis.ZRangeArgs(ctx, redis.ZRangeArgs{
			Key: database.OrgKey(org, "policy-names"), Start: "(" + after, Stop: "+", ByLex: true, Count: int64(count),
		}).Result()
		return err
	})
	return names, err
}

// PutPolicy writes a policy.
func (t *Txn) PutPolicy(policy *coppicev1.Policy) {
	t.db.Do("HSET", t.db.Key("policies"), policy.GetName(), t.db.Encode(&recordv1.Policy{Policy: policy}))
	t.db.Do("ZADD", t.db.Key("policy-names"), 0, policy.GetName())
	t.db.Do("HINCRBY", t.db.Key("policies"), revisionField, 1)
}

// DeletePolicy removes a policy.
func (t *Txn) DeletePolicy(name string) {
	t.db.Do("HDEL", t.db.Key("policies"), name)
	t.db.Do("ZREM", t.db.Key("policy-names"), name)
	t.db.Do("HINCRBY", t.db.Key("policies"), revisionField, 1)
}

// PutCeiling writes the organisation's ceiling, or removes it if ceiling is nil.
func (t *Txn) PutCeiling(ceiling *coppicev1.Policy) {
	if ceiling == nil {
		t.db.Do("HDEL", t.db.Key("policies"), ceilingField)
	} else {
		t.db.Do("HSET", t.db.Key("policies"), ceilingField, t.db.Encode(&recordv1.Policy{Policy: ceiling}))
	}
	t.db.Do("HINCRBY", t.db.Key("policies"), revisionField, 1)
}
