package lifecycle

import (
	"context"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const (
	// A session that crashes more often than maxCrashes in crashWindow is in a loop.
	maxCrashes  = 3
	crashWindow = 10 * time.Minute
	// Of a recovery's attempts, the first few are from the checkpoint, and the others
	// from the disk.
	checkpointAttempts, maxAttempts = 2, 5
	// maxRewind is the most work that is given up unasked to get processes back, unless
	// the session's own schedule leaves longer gaps.
	maxRewind = 30 * time.Minute
)

// crashed decides whether a failed session comes back by itself. byHand says what
// its owner can do otherwise.
func crashed(session *store.Session, reason, byHand string) {
	r, now := session.Record, timestamppb.Now()
	r.CrashTimes = append(slices.DeleteFunc(r.CrashTimes, func(at *timestamppb.Timestamp) bool { return time.Since(at.AsTime()) > crashWindow }), now)
	if len(r.GetCrashTimes()) > maxCrashes {
		enter(session, failed, fmt.Sprintf("%s; that is %d crashes in %.0f minutes, so it is not started again; %s", reason, len(r.GetCrashTimes()), crashWindow.Minutes(), byHand), 0)
		return
	}
	enter(session, failed, reason+"; it is coming back by itself", 0)
	r.Recovery = newRecovery(session, reason)
}

func newRecovery(session *store.Session, reason string) *recordv1.Recovery {
	return &recordv1.Recovery{Reason: reason, CrashTime: timestamppb.Now(), AttemptTime: timestamppb.Now(), Paused: session.Record.GetPausedByCaller()}
}

// attemptRecovery makes the next attempt at bringing a crashed session back.
func (m *Manager) attemptRecovery(ctx context.Context, session *store.Session) error {
	if session.Record.GetStranded() && !m.fleet.Outwaited(session.GetNode()) {
		return nil
	}
	recovery := session.Record.GetRecovery()
	recovery.Attempts++
	recovery.AttemptTime = timestamppb.New(time.Now().Add(time.Second << (min(recovery.GetAttempts(), maxAttempts) - 1)))

	op, err := m.planRecovery(ctx, session)
	if err != nil {
		message := "could not recover the session: " + status.Convert(err).Message()
		if known := recoveryFailed(session, message); known {
			return m.amend(ctx, session, nil)
		}
		return m.amend(ctx, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_STEP_FAILED, Message: message})
	}
	p := m.newPlan(session.GetOrganisation())
	p.begin(session, op)
	m.inBackground(p)
	return nil
}

// recoveryFailed gives the session up if that attempt was the last, and reports whether
// its failures have been told of often enough.
func recoveryFailed(session *store.Session, failure string) (known bool) {
	switch recovery := session.Record.GetRecovery(); {
	case recovery.GetAttempts() < maxAttempts:
	case session.Record.GetStranded():
		session.StateReason = recovery.GetReason() + "; " + failure + "; that is tried again until it works, or the node returns"
		return recovery.GetAttempts() > maxAttempts
	default:
		session.StateReason, session.Record.Recovery = recovery.GetReason()+"; "+failure+"; restore it once that is mended", nil
	}
	return false
}

// recoveryPoint picks what a session comes back from, and says how far back that is.
func (m *Manager) recoveryPoint(ctx context.Context, session *store.Session) (from *recordv1.Snapshot, rewound time.Duration, diskOnly bool, err error) {
	recovery, checkpoint := session.Record.GetRecovery(), session.Record.GetCheckpoint()
	crashTime, early := recovery.GetCrashTime().AsTime(), recovery.GetAttempts() <= checkpointAttempts
	newest, err := m.lastResort(ctx, session)
	// With the node's disk gone, storage's newest snapshot is all that there is.
	if err == nil && (session.Record.GetStranded() || newest.GetSnapshot().GetId() != session.GetHeadSnapshotId()) {
		return newest, crashTime.Sub(retention.Time(newest)), !early && !session.Record.GetStranded(), nil
	}
	rewound = crashTime.Sub(checkpoint.GetTime().AsTime())
	if checkpoint != nil && early && rewound <= max(maxRewind, 2*session.GetSnapshotSchedule().GetFullInterval().AsDuration()) {
		from, err := m.store.SnapshotOf(ctx, checkpoint.GetSnapshot())
		if status.Code(err) != codes.NotFound && (err != nil || m.withinReach(from)) {
			return from, rewound, false, err
		}
	}
	return newest, crashTime.Sub(retention.Time(newest)), true, err
}

func (m *Manager) planRecovery(ctx context.Context, session *store.Session) (*recordv1.Operation, error) {
	recovery := session.Record.GetRecovery()
	from, rewound, diskOnly, err := m.recoveryPoint(ctx, session)
	if err != nil {
		return nil, err
	}
	op := &recordv1.Operation{Kind: opRecover, Rewound: durationpb.New(max(rewound, 0))}
	op.Reason = fmt.Sprintf("%s, and came back from %s, which lacks the last %s", recovery.GetReason(), describeTime(from), op.GetRewound().AsDuration().Round(time.Second/10))
	if head := session.GetHeadSnapshotId(); from.GetSnapshot().GetCause() == coppicev1.SnapshotCause_SNAPSHOT_CAUSE_CRASH && diskOnly {
		op.Reason = recovery.GetReason() + ", and came back with its disk as it was then"
	} else if head != "" && head != from.GetSnapshot().GetId() {
		op.Reason += "; its newest files are in snapshot " + head
		if session.Record.GetStranded() {
			op.Reason += ", which only that node has"
		}
	}
	op.Start, err = m.planStart(session, session.GetSize(), from, diskOnly)
	if status.Code(err) == codes.FailedPrecondition && recovery.GetAttempts() > checkpointAttempts {
		// No node that is left can run its memory.
		op.Start, err = m.planStart(session, session.GetSize(), from, true)
	}
	if err == nil {
		op.Start.Paused = recovery.GetPaused()
	}
	return op, err
}
