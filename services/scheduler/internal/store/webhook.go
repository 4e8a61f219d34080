package store

import (
	"context"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/coppice/coppice/internal/database"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// ApprovalSettings is an organisation's settings, as they were read.
type ApprovalSettings struct {
	*recordv1.ApprovalSettings
	stored string
}

// ApprovalSettings reads the settings, which are empty if none was ever set.
func (s *Store) ApprovalSettings(ctx context.Context, org string) (read *ApprovalSettings, err error) {
	read = &ApprovalSettings{ApprovalSettings: &recordv1.ApprovalSettings{Settings: &coppicev1.ApprovalSettings{}}}
	read.stored, err = s.db.Read(ctx, database.OrgKey(org, "approval-settings"), "record", read.ApprovalSettings)
	return read, err
}

// PutApprovalSettings writes them back, unless another has meanwhile.
func (t *Txn) PutApprovalSettings(settings *ApprovalSettings) {
	t.db.Guard(t.db.Key("approval-settings"), "record", settings.stored)
	t.db.Do("HSET", t.db.Key("approval-settings"), "record", t.db.Encode(settings.ApprovalSettings))
}

// Post is a message for a webhook.
type Post struct {
	*recordv1.Post
	ID     string
	stored string
}

// DuePosts returns up to count of the posts whose time has come.
func (s *Store) DuePosts(ctx context.Context, org string, count int) (posts []*Post, _ error) {
	due, err := database.Get(ctx, func() ([]string, error) {
		return s.db.Redis.ZRangeArgs(ctx, redis.ZRangeArgs{
			Key: database.OrgKey(org, "posts-due"), Start: "-inf", Stop: time.Now().UnixMilli(), ByScore: true, Count: int64(count),
		}).Result()
	})
	for _, id := range due {
		post := &Post{Post: &recordv1.Post{}, ID: id}
		if post.stored, err = s.db.Read(ctx, database.OrgKey(org, "posts"), id, post.Post); err != nil {
			return nil, err
		} else if post.stored != "" {
			posts = append(posts, post)
		}
	}
	return posts, err
}

// PutPost plans a post's next attempt, unless another has since it was read.
func (t *Txn) PutPost(post *Post, due time.Time) {
	t.db.Guard(t.db.Key("posts"), post.ID, post.stored)
	t.db.Do("HSET", t.db.Key("posts"), post.ID, t.db.Encode(post.Post))
	t.db.Do("ZADD", t.db.Key("posts-due"), due.UnixMilli(), post.ID)
}

// DelayPost moves the next attempt of a post that is still there.
func (t *Txn) DelayPost(id string, due time.Time) {
	t.db.Do("ZADD", t.db.Key("posts-due"), "XX", due.UnixMilli(), id)
}

// DeletePost removes a post.
func (t *Txn) DeletePost(id string) {
	t.db.Do("HDEL", t.db.Key("posts"), id)
	t.db.Do("ZREM", t.db.Key("posts-due"), id)
}
