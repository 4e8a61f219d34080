package store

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

// keyLocation says where a key's record is stored. A token has its own hash, so that Redis can
// expire it.
func keyLocation(id string) (key, field string) {
	if ids.Token.Is(id) {
		return database.GlobalKey("token", id), "record"
	}
	return database.GlobalKey("api-keys"), id
}

// Key reads an API key or a token, and returns nil if there is none.
func (s *Store) Key(ctx context.Context, id string) (*recordv1.Key, error) {
	r := &recordv1.Key{}
	key, field := keyLocation(id)
	if found, err := s.read(ctx, key, field, r); !found || err != nil {
		return nil, err
	}
	return r, nil
}

// AddKey writes a key unless it exists, even if revoked. In both cases r becomes the stored
// record.
func (s *Store) AddKey(ctx context.Context, r *recordv1.Key) error {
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

// RevokeKey marks a key as revoked, unless it already is. A token is deleted instead.
func (s *Store) RevokeKey(ctx context.Context, r *recordv1.Key) error {
	if r.GetKey().GetRevokeTime() != nil {
		return nil
	}
	r.Key.RevokeTime = timestamppb.Now()
	if ids.Token.Is(r.GetKey().GetId()) {
		_, err := s.RemoveKey(ctx, r)
		return err
	}
	return s.write(ctx, database.GlobalKey("api-keys"), r.GetKey().GetId(), r)
}

// RemoveKey deletes a key or a token. If several callers race, at most one gets true.
func (s *Store) RemoveKey(ctx context.Context, r *recordv1.Key) (bool, error) {
	key, field := keyLocation(r.GetKey().GetId())
	count, err := database.Get(ctx, func() (int64, error) { return s.db.Redis.HDel(ctx, key, field).Result() })
	if err != nil {
		return false, err
	}
	return count > 0, database.Retry(ctx, func() error {
		return s.db.Redis.SRem(ctx, database.OrgKey(r.GetKey().GetOrganisation(), "key-ids"), r.GetKey().GetId()).Err()
	})
}

// Keys reads an organisation's keys, sorted by id.
func (s *Store) Keys(ctx context.Context, org string) (keys []*recordv1.Key, _ error) {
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
