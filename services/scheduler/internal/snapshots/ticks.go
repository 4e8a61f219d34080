package snapshots

import (
	"fmt"
	"slices"

	"github.com/coppice/coppice/internal/ids"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// maxTickFailure limits the characters that are kept of a node's error message.
const maxTickFailure = 2000

// TickRecorded reports whether a tick has been added to the session, even if its snapshot has been
// deleted since. A node never reports a tick without the earlier ones, so the last one is enough to tell.
// It is false for all ticks of a sandbox once a later sandbox's tick has been added.
func TickRecorded(session *store.Session, generation uint64, tick *nodev1.Tick) bool {
	return session.Record.GetTickGeneration() == generation && tick.GetSequence() <= session.Record.GetTickSequence()
}

// NewTicks returns those ticks of the session's current sandbox that are not recorded yet.
func NewTicks(session *store.Session, ticks []*nodev1.Tick) []*nodev1.Tick {
	return slices.DeleteFunc(slices.Clone(ticks), func(tick *nodev1.Tick) bool { return TickRecorded(session, session.GetGeneration(), tick) })
}

// AddTicks adds the result of NewTicks to the session's history, or for a failed tick shows the
// problem. It takes the current head and returns the new one. The caller must write the session in
// the same transaction.
func AddTicks(txn *store.Txn, session *store.Session, head *recordv1.Snapshot, ticks []*nodev1.Tick) *recordv1.Snapshot {
	for _, tick := range ticks {
		session.Record.TickGeneration, session.Record.TickSequence = session.GetGeneration(), tick.GetSequence()
		info := tick.GetInfo()
		if info == nil {
			RecordProblem(txn, session, tick.GetFull(), fmt.Sprintf("could not snapshot the session: %.*s", maxTickFailure, tick.GetFailure()))
			continue
		}
		taken := NewRecord(session.GetNode(), info, &coppicev1.Snapshot{
			Id: ids.Tick(session.GetId(), session.GetGeneration(), tick.GetSequence()), SessionId: session.GetId(),
			Cause: coppicev1.SnapshotCause_SNAPSHOT_CAUSE_SCHEDULE,
		})
		if info.GetOfPausedSandbox() {
			state.StampClock(taken, session)
		} else {
			// The session may have stopped since, and then this snapshot lacks its last work.
			taken.ClockLag = session.Record.GetClockLag()
		}
		setHead(txn, session, head, taken)
		head = taken
	}
	return head
}
