package state

import (
	"cmp"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// A session's running clock advances only while the session runs, and a start from a snapshot
// sets it back to the snapshot's. So the difference between the clocks of a session and of a
// snapshot that it descends from is the amount of work that the snapshot lacks.

// Clock reads the running clock at a time when the session was in its current state.
func Clock(session *store.Session, at *timestamppb.Timestamp) time.Time {
	return cmp.Or(session.Record.GetStopTime(), at).AsTime().Add(-session.Record.GetClockLag().AsDuration())
}

// SnapshotClock is what the running clock showed when a snapshot was taken.
func SnapshotClock(snapshot *recordv1.Snapshot) time.Time {
	return retention.Time(snapshot).Add(-snapshot.GetClockLag().AsDuration())
}

// StampClock writes the session's clock into a snapshot that was just taken.
func StampClock(snapshot *recordv1.Snapshot, session *store.Session) {
	snapshot.ClockLag = durationpb.New(retention.Time(snapshot).Sub(Clock(session, snapshot.GetSnapshot().GetCreateTime())))
}

// StopClock records when the session stopped running, unless its clock is stopped already. Nil means now.
func StopClock(session *store.Session, at *timestamppb.Timestamp) {
	session.Record.StopTime = cmp.Or(session.Record.GetStopTime(), at, timestamppb.Now())
}

// SetClock sets the clock, which then advances if the session is running.
func SetClock(session *store.Session, to time.Time) {
	now := timestamppb.Now()
	session.Record.ClockLag, session.Record.StopTime = durationpb.New(now.AsTime().Sub(to)), now
	if session.GetState() == Running {
		session.Record.StopTime = nil
	}
}

// WorkSince is how long the session has run since a snapshot that it descends from.
func WorkSince(session *store.Session, snapshot *recordv1.Snapshot) time.Duration {
	return Clock(session, timestamppb.Now()).Sub(SnapshotClock(snapshot))
}

// HasNotRunSince reports whether a stopped session did no work after a snapshot, which may be nil.
func HasNotRunSince(session *store.Session, snapshot *recordv1.Snapshot) bool {
	return snapshot != nil && WorkSince(session, snapshot) == 0
}
