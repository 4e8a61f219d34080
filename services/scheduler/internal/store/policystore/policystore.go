// Package policystore keeps each organisation's named policies and its ceiling in Redis.
package policystore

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

// Store reads and writes these records. It is safe for concurrent use.
type Store struct {
	db *database.DB
}

// New returns a store on a database.
func New(db *database.DB) *Store { return &Store{db: db} }

// These fields are in the same hash as an organisation's policies, so that one read returns
// everything that applies to a session. They cannot collide with a policy, whose name has no
// space.
const (
	// revisionField counts the changes to any of the policies.
	revisionField = "policies revision"
	ceilingField  = "the ceiling"
)

// Get reads a policy.
func (s *Store) Get(ctx context.Context, org, name string) (*coppicev1.Policy, error) {
	found, _, err := s.GetWithRevision(ctx, org, name)
	if err == nil && found == nil {
		err = status.Errorf(codes.NotFound, "there is no policy %.80q: set it first, list the policies to see their names, or use one of %s",
			name, strings.Join(slices.Sorted(maps.Keys(policy.Shipped())), ", "))
	}
	return found, err
}

// GetWithRevision reads a policy, which is nil if there is none, and the number of changes to
// any of the organisation's policies.
func (s *Store) GetWithRevision(ctx context.Context, org, name string) (*coppicev1.Policy, uint64, error) {
	found, err := s.policies(ctx, org, revisionField, name)
	return found.Own, found.Revision, err
}

// Policies are a session's own policy and its organisation's ceiling. Either may be nil.
type Policies struct {
	Own, Ceiling *coppicev1.Policy
	Revision     uint64
}

// ForSession reads the policies that apply to a session.
func (s *Store) ForSession(ctx context.Context, session *coppicev1.Session) (Policies, error) {
	return s.policies(ctx, session.GetOrganisation(), revisionField, session.GetEgress().GetPolicy(), ceilingField)
}

// Ceiling reads the policy that applies to all of an organisation's sessions, or nil if there is
// none.
func (s *Store) Ceiling(ctx context.Context, org string) (*coppicev1.Policy, error) {
	found, err := s.ForSession(ctx, &coppicev1.Session{Organisation: org})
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
	return decode(fields[1], values)
}

// ReadAhead is a ForSession that shares a round trip with the read of the session.
type ReadAhead struct{ reply *redis.SliceCmd }

// Queue adds the read to a pipeline.
func (r *ReadAhead) Queue(ctx context.Context, pipe redis.Pipeliner, org string) {
	r.reply = pipe.HMGet(ctx, database.OrgKey(org, "policies"), revisionField, "", ceilingField)
}

// For returns the session's policies. It returns nil if they need a read of their own, as when the
// session names one of its organisation's.
func (r *ReadAhead) For(session *coppicev1.Session) *Policies {
	name := session.GetEgress().GetPolicy()
	if name != "" && policy.Shipped()[name] == "" {
		return nil
	}
	found, err := decode(name, r.reply.Val())
	if err != nil {
		return nil
	}
	return &found
}

// decode takes the values that policies reads for the policy with this name.
func decode(name string, values []any) (_ Policies, err error) {
	own, ceiling := &recordv1.Policy{}, &recordv1.Policy{}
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

// Names returns up to count names that sort after a given one.
func (s *Store) Names(ctx context.Context, org, after string, count int) ([]string, error) {
	return s.db.After(ctx, database.OrgKey(org, "policy-names"), after, count)
}

// Put writes a policy.
func Put(txn *database.Txn, policy *coppicev1.Policy) {
	txn.Do("HSET", txn.Key("policies"), policy.GetName(), txn.Encode(&recordv1.Policy{Policy: policy}))
	txn.Do("ZADD", txn.Key("policy-names"), 0, policy.GetName())
	txn.Do("HINCRBY", txn.Key("policies"), revisionField, 1)
}

// Delete removes a policy.
func Delete(txn *database.Txn, name string) {
	txn.Do("HDEL", txn.Key("policies"), name)
	txn.Do("ZREM", txn.Key("policy-names"), name)
	txn.Do("HINCRBY", txn.Key("policies"), revisionField, 1)
}

// PutCeiling writes the organisation's ceiling, or removes it if ceiling is nil.
func PutCeiling(txn *database.Txn, ceiling *coppicev1.Policy) {
	if ceiling == nil {
		txn.Do("HDEL", txn.Key("policies"), ceilingField)
	} else {
		txn.Do("HSET", txn.Key("policies"), ceilingField, txn.Encode(&recordv1.Policy{Policy: ceiling}))
	}
	txn.Do("HINCRBY", txn.Key("policies"), revisionField, 1)
}
