package store

import (
	"context"
	"strconv"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/record"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// revisionField counts the changes to an organisation's policies. It is in their
// hash, so that one read gets a policy and its revision. No name has a space.
const revisionField = "policies revision"

// Policy reads a policy.
func (s *Store) Policy(ctx context.Context, org, name string) (*coppicev1.Policy, error) {
	policy, _, err := s.PolicyAndRevision(ctx, org, name)
	if err == nil && policy == nil {
		err = status.Errorf(codes.NotFound, "there is no policy %.80q: set it first, or list the policies to see their names", name)
	}
	return policy, err
}

// PolicyAndRevision reads a policy, which is nil if there is none, and how often
// any of the organisation's policies has changed.
func (s *Store) PolicyAndRevision(ctx context.Context, org, name string) (*coppicev1.Policy, uint64, error) {
	var values []any
	err := database.Try(ctx, func() (err error) {
		values, err = s.db.Redis.HMGet(ctx, database.OrgKey(org, "policies"), revisionField, name).Result()
		return err
	})
	if err != nil {
		return nil, 0, err
	}
	count, _ := values[0].(string)
	revision, _ := strconv.ParseUint(count, 10, 64)
	r := &recordv1.Policy{}
	if data, ok := values[1].(string); ok && name != revisionField {
		err = record.Unmarshal([]byte(data), r)
	}
	return r.GetPolicy(), revision, err
}

// PolicyNames returns up to count names that sort after a given one.
func (s *Store) PolicyNames(ctx context.Context, org, after string, count int) (names []string, err error) {
	err = database.Try(ctx, func() error {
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
