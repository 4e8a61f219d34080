package store

import (
	"context"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/database"
)

// Never is later than any time that a record can hold.
var Never = time.Date(10000, 1, 1, 0, 0, 0, 0, time.UTC)

// At is the time of something that may not be planned at all.
func At(planned *timestamppb.Timestamp) time.Time {
	if planned == nil {
		return Never
	}
	return planned.AsTime()
}

// SuspendDue is when the session is to be suspended for its deadline, or for having
// been paused long enough.
func (s *Session) SuspendDue() time.Time {
	if s.placement() == "" {
		return Never
	}
	times := []time.Time{At(s.GetSuspendTime())}
	if after, since := s.GetIdlePolicy().GetSuspendAfter().AsDuration(), s.Record.GetActiveTime(); after > 0 && since != nil {
		times = append(times, since.AsTime().Add(after))
	}
	due := slices.MinFunc(times, time.Time.Compare)
	if retry := s.Record.GetSleepRetryTime().AsTime(); retry.After(due) {
		return retry
	}
	return due
}

// Due lists the sessions that have something planned before a time.
func (s *Store) Due(ctx context.Context, org string, before time.Time) ([]string, error) {
	return database.Get(ctx, func() ([]string, error) {
		return s.db.Redis.ZRangeArgs(ctx, redis.ZRangeArgs{Key: database.OrgKey(org, "due"), Start: "-inf", Stop: before.UnixMilli(), ByScore: true}).Result()
	})
}

// plan files a session under the first thing that is planned for it.
func (t *Txn) plan(session *Session) {
	due := slices.MinFunc([]time.Time{
		session.SuspendDue(),
		At(session.GetDeleteTime()),
		At(session.Record.GetRecovery().GetAttemptTime()),
		At(session.Record.GetWakeTime()),
		At(session.Record.GetTidyTime()),
		At(session.Record.GetUploadTime()),
	}, time.Time.Compare)
	if due.Before(Never) {
		t.db.Do("ZADD", t.db.Key("due"), due.UnixMilli(), session.GetId())
	} else {
		t.db.Do("ZREM", t.db.Key("due"), session.GetId())
	}
}
