package lifecycle

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const (
	// A session that crashes more often than maxCrashes in crashWindow is in a loop.
	maxCrashes  = 3
	crashWindow = 10 * time.Minute
	// A recovery's first few attempts may be from a checkpoint, and the others are from the disk.
	checkpointAttempts, maxAttempts = 2, 5
	// maxRewind is the most work that a recovery gives up in order to get processes back or
	// to avoid a damaged disk, unless the session's own schedule leaves longer gaps.
	maxRewind = 30 * time.Minute
)

// crashed decides whether a failed session comes back by itself. byHand says what
// its owner can do otherwise.
func crashed(session *store.Session, reason, byHand string, endUnseen bool) {
	r, now := session.Record, timestamppb.Now()
	r.CrashTimes = append(slices.DeleteFunc(r.CrashTimes, func(at *timestamppb.Timestamp) bool { return time.Since(at.AsTime()) > crashWindow }), now)
	if len(r.GetCrashTimes()) > maxCrashes {
		enter(session, failed, fmt.Sprintf("%s; that is %d crashes in %.0f minutes, so it is not started again; %s", reason, len(r.GetCrashTimes()), crashWindow.Minutes(), byHand), 0)
		return
	}
	enter(session, failed, reason+"; it is coming back by itself", 0)
	r.Recovery = newRecovery(session, reason)
	r.Recovery.EndUnseen = endUnseen
}

func newRecovery(session *store.Session, reason string) *recordv1.Recovery {
	return &recordv1.Recovery{Reason: reason, AttemptTime: timestamppb.Now(), Paused: session.Record.GetPausedByCaller()}
}

// attemptRecovery makes the next attempt at bringing a crashed session back.
func (m *Manager) attemptRecovery(ctx context.Context, session *store.Session) error {
	if session.Record.GetStranded() && !m.fleet.LeaseExpired(session.GetNode()) {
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

// recoveryPoint picks what a session comes back from.
func (m *Manager) recoveryPoint(ctx context.Context, session *store.Session) (from *recordv1.Snapshot, diskOnly bool, err error) {
	early := session.Record.GetRecovery().GetAttempts() <= checkpointAttempts
	newest, err := m.lastResort(ctx, session)
	switch {
	case err != nil:
		return nil, false, err
	case session.Record.GetStranded():
		// Storage's newest snapshot is all that there is.
		return newest, false, nil
	case !early || newest.GetSnapshot().GetId() != session.GetHeadSnapshotId():
		return newest, !early, nil
	}
	if newest.GetInfo().GetDiskDamaged() {
		if before, err := m.snapshotWithinReach(ctx, parentOf(session, newest)); err != nil {
			return nil, false, err
		} else if before != nil && mayRewindTo(session, before) {
			newest = before
		}
	}
	checkpoint, err := m.snapshotWithinReach(ctx, session.Record.GetCheckpoint().GetSnapshot())
	if checkpoint != nil && (sameDisk(checkpoint, newest.GetInfo().GetDiskId()) ||
		(session.GetOnCrash() == coppicev1.CrashPolicy_CRASH_POLICY_CHECKPOINT && mayRewindTo(session, checkpoint))) {
		return checkpoint, false, nil
	}
	return newest, false, err
}

func mayRewindTo(session *store.Session, snapshot *recordv1.Snapshot) bool {
	return sessionClock(session, timestamppb.Now()).Sub(snapshotClock(snapshot)) <= max(maxRewind, 2*session.GetSnapshotSchedule().GetFullInterval().AsDuration())
}

// parentOf is the snapshot before one of the session's, or else the one that the session began as.
func parentOf(session *store.Session, snapshot *recordv1.Snapshot) *nodev1.SnapshotRef {
	if id := snapshot.GetSnapshot().GetParentSnapshotId(); id != "" {
		return session.SnapshotRef(id)
	}
	return originOf(session)
}

// snapshotWithinReach is nil for a nil ref, and for a snapshot that is gone or out of reach.
func (m *Manager) snapshotWithinReach(ctx context.Context, ref *nodev1.SnapshotRef) (*recordv1.Snapshot, error) {
	if ref == nil {
		return nil, nil
	}
	snapshot, err := m.store.SnapshotOf(ctx, ref)
	if status.Code(err) == codes.NotFound || (err == nil && !m.withinReach(snapshot)) {
		return nil, nil
	}
	return snapshot, err
}

func (m *Manager) planRecovery(ctx context.Context, session *store.Session) (*recordv1.Operation, error) {
	recovery := session.Record.GetRecovery()
	from, diskOnly, err := m.recoveryPoint(ctx, session)
	if err != nil {
		return nil, err
	}
	start, err := m.planStart(session, session.GetSize(), from, diskOnly)
	if status.Code(err) == codes.FailedPrecondition && recovery.GetAttempts() > checkpointAttempts {
		// No node that is left can run its memory.
		start, err = m.planStart(session, session.GetSize(), from, true)
	}
	if err != nil {
		return nil, err
	}
	start.Paused = recovery.GetPaused()
	loss, err := m.lossOnStart(ctx, session, from, start.GetDiskOnly(), recovery.GetReason())
	reason := cmp.Or(loss.GetMessage(), recovery.GetReason()+", and the session came back from "+describeTime(from)+" with nothing lost")
	return &recordv1.Operation{Kind: opRecover, Start: start, Reason: reason, Loss: loss}, err
}
