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
	r.Recovery = &recordv1.Recovery{Reason: reason, CrashTime: now, AttemptTime: now}
}

// attemptRecovery makes the next attempt at bringing a crashed session back.
func (m *Manager) attemptRecovery(ctx context.Context, session *store.Session) error {
	recovery := session.Record.GetRecovery()
	recovery.Attempts++
	recovery.AttemptTime = timestamppb.New(time.Now().Add(time.Second << (recovery.GetAttempts() - 1)))

	op, err := m.planRecovery(ctx, session)
	if err != nil {
		message := "could not recover the session: " + status.Convert(err).Message()
		recoveryFailed(session, message)
		return m.amend(ctx, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_STEP_FAILED, Message: message})
	}
	p := m.newPlan(session.GetOrganisation())
	p.begin(session, op)
	m.inBackground(p)
	return nil
}

// recoveryFailed gives the session up if that attempt was the last.
func recoveryFailed(session *store.Session, failure string) {
	if recovery := session.Record.GetRecovery(); recovery.GetAttempts() >= maxAttempts {
		session.StateReason, session.Record.Recovery = recovery.GetReason()+"; "+failure+"; restore it once that is mended", nil
	}
}

func (m *Manager) planRecovery(ctx context.Context, session *store.Session) (*recordv1.Operation, error) {
	recovery, checkpoint := session.Record.GetRecovery(), session.Record.GetCheckpoint()
	crashTime := recovery.GetCrashTime().AsTime()
	rewound := crashTime.Sub(checkpoint.GetTime().AsTime())

	var from *recordv1.Snapshot
	var err error
	recent := rewound <= max(maxRewind, 2*session.GetSnapshotSchedule().GetFullInterval().AsDuration())
	if checkpoint != nil && recent && recovery.GetAttempts() <= checkpointAttempts {
		if from, err = m.store.SnapshotOf(ctx, checkpoint.GetSnapshot()); err != nil && status.Code(err) != codes.NotFound {
			return nil, err
		}
	}
	diskOnly := from == nil
	if diskOnly {
		if from, err = m.latest(ctx, session); err != nil {
			return nil, err
		}
		rewound = crashTime.Sub(retention.Time(from))
	}

	op := &recordv1.Operation{Kind: opRecover, Rewound: durationpb.New(max(rewound, 0))}
	op.Reason = fmt.Sprintf("%s, and came back from %s, which lacks the last %s", recovery.GetReason(), describeTime(from), op.GetRewound().AsDuration().Round(time.Second/10))
	if head := session.GetHeadSnapshotId(); from.GetSnapshot().GetCause() == coppicev1.SnapshotCause_SNAPSHOT_CAUSE_CRASH && diskOnly {
		op.Reason = recovery.GetReason() + ", and came back with its disk as it was then"
	} else if head != "" && head != from.GetSnapshot().GetId() {
		op.Reason += "; its newest files are in snapshot " + head
	}
	op.Start, err = m.planStart(session, session.GetSize(), from, diskOnly)
	return op, err
}
