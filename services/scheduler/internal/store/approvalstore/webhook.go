package approvalstore

import (
	"context"
	"time"

	"github.com/coppice/coppice/internal/database"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Settings is an organisation's settings for approvals, as they were when they were read.
type Settings struct {
	*recordv1.ApprovalSettings
	stored string
}

// ApprovalSettings reads the settings, which are empty if they were never set.
func (s Store) ApprovalSettings(ctx context.Context, org string) (read *Settings, err error) {
	read = &Settings{ApprovalSettings: &recordv1.ApprovalSettings{Settings: &coppicev1.ApprovalSettings{}}}
	read.stored, err = s.Database().Read(ctx, database.OrgKey(org, "approval-settings"), "record", read.ApprovalSettings)
	return read, err
}

// PutApprovalSettings writes the settings. The commit conflicts if they have changed since they
// were read.
func (t Txn) PutApprovalSettings(settings *Settings) {
	t.Database().Guard(t.Database().Key("approval-settings"), "record", settings.stored)
	t.Database().Do("HSET", t.Database().Key("approval-settings"), "record", t.Database().Encode(settings.ApprovalSettings))
}

// Message is a message that has yet to be delivered to a webhook.
type Message struct {
	*recordv1.Post
	ID     string
	stored string
}

// DueMessages returns up to count of the messages whose next attempt is due.
func (s Store) DueMessages(ctx context.Context, org string, count int) (messages []*Message, _ error) {
	due, err := s.Database().Due(ctx, database.OrgKey(org, "posts-due"), time.Now(), count)
	for _, id := range due {
		message := &Message{Post: &recordv1.Post{}, ID: id}
		if message.stored, err = s.Database().Read(ctx, database.OrgKey(org, "posts"), id, message.Post); err != nil {
			return nil, err
		} else if message.stored != "" {
			messages = append(messages, message)
		}
	}
	return messages, err
}

// PutMessage writes a message and schedules its next attempt. The commit conflicts if it has
// changed since it was read.
func (t Txn) PutMessage(message *Message, due time.Time) {
	t.Database().Guard(t.Database().Key("posts"), message.ID, message.stored)
	t.Database().Do("HSET", t.Database().Key("posts"), message.ID, t.Database().Encode(message.Post))
	t.Database().Do("ZADD", t.Database().Key("posts-due"), due.UnixMilli(), message.ID)
}

// DelayMessage reschedules a message's next attempt, unless the message has been deleted.
func (t Txn) DelayMessage(id string, due time.Time) {
	t.Database().Do("ZADD", t.Database().Key("posts-due"), "XX", due.UnixMilli(), id)
}

// DeleteMessage removes a message.
func (t Txn) DeleteMessage(id string) {
	t.Database().Do("HDEL", t.Database().Key("posts"), id)
	t.Database().Do("ZREM", t.Database().Key("posts-due"), id)
}
