// Package keystore keeps API keys and tokens in Redis. They are found by id alone, before the
// caller's organisation is known, so they are not part of an organisation's transactions.
package keystore

import (
	"context"
	"slices"

	"github.com/redis/go-redis/v9"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/record"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
)

// Store reads and writes these records. It is safe for concurrent use.
type Store struct {
	db *database.DB
}

// New returns a store on a database.
func New(db *database.DB) *Store { return &Store{db: db} }

// keyLocation says where a key's record is stored. A token has its own hash, so that Redis can
// expire it.
func keyLocation(id string) (key, field string) {
	if ids.Token.Is(id) {
		return database.GlobalKey("token", id), "record"
	}
	return database.GlobalKey("api-keys"), id
}

// Get reads an API key or a token, and returns nil if there is none.
func (s *Store) Get(ctx context.Context, id string) (*recordv1.Key, error) {
	found, err := s.GetAll(ctx, id)
	return found[id], err
}

// GetAll reads API keys and tokens in one round trip. The result leaves out those that do not exist.
func (s *Store) GetAll(ctx context.Context, list ...string) (map[string]*recordv1.Key, error) {
	replies := map[string]*redis.SliceCmd{}
	err := database.Retry(ctx, func() error {
		_, err := s.db.Redis.Pipelined(ctx, func(pipe redis.Pipeliner) error {
			for _, id := range list {
				// HGET's error for a missing field would hide a later command's failure.
				key, field := keyLocation(id)
				replies[id] = pipe.HMGet(ctx, key, field)
			}
			return nil
		})
		return err
	})
	if err != nil {
		return nil, err
	}
	found := map[string]*recordv1.Key{}
	for id, reply := range replies {
		if data, ok := reply.Val()[0].(string); ok {
			found[id] = &recordv1.Key{}
			if err := record.Unmarshal([]byte(data), found[id]); err != nil {
				return nil, err
			}
		}
	}
	return found, nil
}

// Add writes a key unless it exists, even if revoked. In both cases r becomes the stored
// record.
func (s *Store) Add(ctx context.Context, r *recordv1.Key) error {
	id := r.GetKey().GetId()
	if org := r.GetKey().GetOrganisation(); org != "" {
		if err := database.Retry(ctx, func() error { return s.db.Redis.SAdd(ctx, database.OrgKey(org, "key-ids"), id).Err() }); err != nil {
			return err
		}
	}
	return s.db.GetOrCreate(ctx, database.GlobalKey("api-keys"), id, r)
}

// AddToken writes a token.
func (s *Store) AddToken(ctx context.Context, r *recordv1.Key) error {
	data, err := record.Marshal(r)
	if err != nil {
		return err
	}
	key, field := keyLocation(r.GetKey().GetId())
	return database.Retry(ctx, func() error {
		_, err := s.db.Redis.TxPipelined(ctx, func(pipe redis.Pipeliner) error {
			pipe.HSet(ctx, key, field, data)
			pipe.PExpireAt(ctx, key, r.GetKey().GetExpireTime().AsTime())
			return nil
		})
		return err
	})
}

// Revoke marks a key as revoked, unless it already is. A token is deleted instead.
func (s *Store) Revoke(ctx context.Context, r *recordv1.Key) error {
	if r.GetKey().GetRevokeTime() != nil {
		return nil
	}
	r.Key.RevokeTime = timestamppb.Now()
	if ids.Token.Is(r.GetKey().GetId()) {
		_, err := s.Remove(ctx, r)
		return err
	}
	return s.db.Write(ctx, database.GlobalKey("api-keys"), r.GetKey().GetId(), r)
}

// Remove deletes a key or a token. If several callers race, at most one gets true.
func (s *Store) Remove(ctx context.Context, r *recordv1.Key) (bool, error) {
	key, field := keyLocation(r.GetKey().GetId())
	count, err := database.Get(ctx, func() (int64, error) { return s.db.Redis.HDel(ctx, key, field).Result() })
	if err != nil {
		return false, err
	}
	return count > 0, database.Retry(ctx, func() error {
		return s.db.Redis.SRem(ctx, database.OrgKey(r.GetKey().GetOrganisation(), "key-ids"), r.GetKey().GetId()).Err()
	})
}

// List reads an organisation's keys, sorted by id.
func (s *Store) List(ctx context.Context, org string) (keys []*recordv1.Key, _ error) {
	list, err := s.db.Members(ctx, database.OrgKey(org, "key-ids"))
	if len(list) == 0 {
		return nil, err
	}
	slices.Sort(list)
	values, err := s.db.Fields(ctx, database.GlobalKey("api-keys"), list...)
	for _, data := range values {
		if data != "" {
			r := &recordv1.Key{}
			if err := record.Unmarshal([]byte(data), r); err != nil {
				return nil, err
			}
			keys = append(keys, r)
		}
	}
	return keys, err
}

// RemoveAll deletes all of an organisation's API keys, which also invalidates their tokens.
func (s *Store) RemoveAll(ctx context.Context, org string) error {
	keys, err := s.List(ctx, org)
	for _, r := range keys {
		if err == nil {
			_, err = s.Remove(ctx, r)
		}
	}
	return err
}
