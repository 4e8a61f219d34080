package store

import (
	"context"
	"errors"

	"github.com/redis/go-redis/v9"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/record"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
)

// Heads is Head for many sessions in one round trip. The result is by session id.
func (s *Store) Heads(ctx context.Context, sessions []*Session) (map[string]*recordv1.Snapshot, error) {
	replies := map[string]*redis.SliceCmd{}
	err := database.Retry(ctx, func() error {
		_, err := s.db.Redis.Pipelined(ctx, func(pipe redis.Pipeliner) error {
			for _, session := range sessions {
				replies[session.GetId()] = pipe.HMGet(ctx, database.OrgKey(session.GetOrganisation(), "snapshots", session.GetId()), session.GetHeadSnapshotId())
			}
			return nil
		})
		return err
	})
	if err != nil {
		return nil, err
	}
	heads := map[string]*recordv1.Snapshot{}
	for id, reply := range replies {
		if data, ok := reply.Val()[0].(string); ok {
			heads[id] = &recordv1.Snapshot{}
			err = errors.Join(err, record.Unmarshal([]byte(data), heads[id]))
		}
	}
	return heads, err
}
