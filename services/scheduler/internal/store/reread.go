package store

import (
	"context"
	"errors"
	"maps"

	"github.com/redis/go-redis/v9"

	"github.com/coppice/coppice/internal/database"
)

// Reread is Sessions for a caller that has read some of the list before, and has not modified them.
// It returns those again if their revisions are still current, which costs far less than a read.
func (s *Store) Reread(ctx context.Context, org string, list []string, known map[string]*Session) (map[string]*Session, error) {
	revisions := make([]*redis.StringCmd, len(list))
	err := database.Retry(ctx, func() error {
		_, err := s.db.Redis.Pipelined(ctx, func(pipe redis.Pipeliner) error {
			for i, id := range list {
				if known[id] != nil {
					revisions[i] = pipe.HGet(ctx, database.OrgKey(org, "session", id), "revision")
				}
			}
			return nil
		})
		if errors.Is(err, redis.Nil) {
			return nil // A session is gone. Any command that failed has no value either, so its session is read.
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	found := make(map[string]*Session, len(list))
	var changed []string
	for i, id := range list {
		if old := known[id]; old != nil && revisions[i].Err() == nil && revisions[i].Val() == old.revision {
			found[id] = old
		} else {
			changed = append(changed, id)
		}
	}
	read, err := s.Sessions(ctx, org, changed)
	maps.Copy(found, read)
	return found, err
}
