package store

import (
	"context"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/database"
)

// Never is later than any time that a record can hold.
var Never = time.Date(10000, 1, 1, 0, 0, 0, 0, time.UTC)

// TimeOrNever converts a timestamp, and returns Never for an unset one.
func TimeOrNever(planned *timestamppb.Timestamp) time.Time {
	if planned == nil {
		return Never
	}
	return planned.AsTime()
}

// SuspendDue returns when the session is to be suspended, because of its deadline or because it
// has been paused for long enough.
func (s *Session) SuspendDue() time.Time {
	if s.placedNode() == "" {
		return Never
	}
	times := []time.Time{TimeOrNever(s.GetSuspendTime())}
	if after, since := s.GetIdlePolicy().GetSuspendAfter().AsDuration(), s.Record.GetActiveTime(); after > 0 && since != nil {
		times = append(times, since.AsTime().Add(after))
	}
	due := slices.MinFunc(times, time.Time.Compare)
	if retry := s.Record.GetSleepRetryTime().AsTime(); retry.After(due) {
		return retry
	}
	return due
}

// DueSessionIDs lists the sessions that have work due before a time.
func (s *Store) DueSessionIDs(ctx context.Context, org string, before time.Time) ([]string, error) {
	return s.db.Due(ctx, database.OrgKey(org, "due"), before, 0)
}

// indexDueTime lists a session in its organisation's queue, under the time of its earliest work.
func (t *Txn) indexDueTime(session *Session) {
	due := slices.MinFunc([]time.Time{
		session.SuspendDue(),
		TimeOrNever(session.GetDeleteTime()),
		TimeOrNever(session.Record.GetRecovery().GetAttemptTime()),
		TimeOrNever(session.Record.GetWakeTime()),
		TimeOrNever(session.Record.GetPruneTime()),
		TimeOrNever(session.Record.GetUploadTime()),
	}, time.Time.Compare)
	if due.Before(Never) {
		t.db.Do("ZADD", t.db.Key("due"), due.UnixMilli(), session.GetId())
	} else {
		t.db.Do("ZREM", t.db.Key("due"), session.GetId())
	}
}
