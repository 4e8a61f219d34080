package lifecycle

import (
	"cmp"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// A session's running clock stands still while the session does, and a start from a
// snapshot sets it to that snapshot's. The difference between a session's clock and that
// of a snapshot which it descends from is therefore the work that the snapshot lacks.

// sessionClock reads the running clock as of a time in the session's present state.
func sessionClock(session *store.Session, at *timestamppb.Timestamp) time.Time {
	return cmp.Or(session.Record.GetStopTime(), at).AsTime().Add(-session.Record.GetClockLag().AsDuration())
}

func snapshotClock(snapshot *recordv1.Snapshot) time.Time {
	return retention.Time(snapshot).Add(-snapshot.GetClockLag().AsDuration())
}

// stampClock gives a snapshot that was just taken the session's clock.
func stampClock(snapshot *recordv1.Snapshot, session *store.Session) {
	snapshot.ClockLag = durationpb.New(retention.Time(snapshot).Sub(sessionClock(session, snapshot.GetSnapshot().GetCreateTime())))
}

// stopClock notes when the session stopped running, unless it had stopped before.
func stopClock(session *store.Session, at *timestamppb.Timestamp) {
	session.Record.StopTime = cmp.Or(session.Record.GetStopTime(), at, timestamppb.Now())
}

// setClock has the clock show a time now, and run on if the session does.
func setClock(session *store.Session, to time.Time) {
	now := timestamppb.Now()
	session.Record.ClockLag, session.Record.StopTime = durationpb.New(now.AsTime().Sub(to)), now
	if session.GetState() == running {
		session.Record.StopTime = nil
	}
}

// holdsLastState reports whether a session that has stopped did not run after a snapshot.
func holdsLastState(snapshot *recordv1.Snapshot, session *store.Session) bool {
	return snapshot != nil && snapshotClock(snapshot).Equal(sessionClock(session, timestamppb.Now()))
}
