package store

import (
	"cmp"
	"context"
	"regexp"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/record"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	eventsPerOrganisation = 100_000
	eventsPerSession      = 1000
	eventBatch            = 256
)

var cursorPattern = regexp.MustCompile(`^\d{1,18}-\d{1,18}$`)

// AddEvent records an event. It must come before a DeleteSession of its session.
func (t *Txn) AddEvent(session *Session, event *coppicev1.Event) {
	event.Time, event.Project = timestamppb.Now(), session.GetProject()
	data := t.db.Encode(&recordv1.Event{Event: event})
	t.db.Do("XADD", t.db.Key("events"), "MAXLEN", "~", eventsPerOrganisation, "*", "record", data)
	t.db.Do("XADD", t.db.Key("events", event.GetSessionId()), "MAXLEN", "~", eventsPerSession, "*", "record", data)
}

// checkEventsKept fails if next is the oldest event of a stream that is long enough to have been
// trimmed, because the caller would then silently miss events.
func (s *Store) checkEventsKept(ctx context.Context, stream, next string, kept int64) error {
	info, err := database.Get(ctx, func() (*redis.XInfoStream, error) { return s.db.Redis.XInfoStream(ctx, stream).Result() })
	if err == nil && info.Length >= kept && info.FirstEntry.ID == next {
		return status.Error(codes.OutOfRange, "events after that cursor are no longer kept: watch again without it, from the oldest that is")
	}
	return err
}

// Events returns a batch of the events after a cursor. With an empty id it returns those of all
// the organisation's sessions.
func (s *Store) Events(ctx context.Context, org, sessionID, after string) ([]*coppicev1.Event, error) {
	stream, kept := database.OrgKey(org, "events"), int64(eventsPerOrganisation)
	if sessionID != "" {
		stream, kept = database.OrgKey(org, "events", sessionID), eventsPerSession
	}
	if after != "" && !cursorPattern.MatchString(after) {
		return nil, status.Error(codes.InvalidArgument, "`after` is not an event's cursor")
	}
	// The range includes the cursor's own event, since Redis 6.0 has no other kind.
	messages, err := database.Get(ctx, func() ([]redis.XMessage, error) {
		return s.db.Redis.XRangeN(ctx, stream, cmp.Or(after, "-"), "+", eventBatch).Result()
	})
	if len(messages) > 0 && messages[0].ID == after {
		messages = messages[1:]
	} else if after != "" && len(messages) == eventBatch {
		// A trimmed stream always holds more than a batch, so a shorter result needs no check.
		if err := s.checkEventsKept(ctx, stream, messages[0].ID, kept); err != nil {
			return nil, err
		}
	}
	var events []*coppicev1.Event
	for _, message := range messages {
		data, _ := message.Values["record"].(string)
		r := &recordv1.Event{}
		if err := record.Unmarshal([]byte(data), r); err != nil {
			return nil, err
		}
		r.Event.Cursor = message.ID
		events = append(events, r.GetEvent())
	}
	return events, err
}
