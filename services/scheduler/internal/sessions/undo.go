package sessions

import (
	"context"
	"errors"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// maxCommandBytes is how much of a command line an undo point keeps.
const maxCommandBytes = 1024

var errFellAsleep = errors.New("the session lost its sandbox before the undo snapshot")

// BeforeCommand wakes the session and makes its current disk the point that an undo goes back to.
// It does nothing unless the session has undo turned on, or forced is set.
func (m *Manager) BeforeCommand(ctx context.Context, org, idOrName, requestID, command string, forced bool) error {
	session, err := m.Store.Session(ctx, org, idOrName)
	if err != nil || (!forced && !session.GetUndo()) {
		return err
	}
	command = strings.ToValidUTF8(command[:min(len(command), maxCommandBytes)], "")
	// A repeated request does not start the command again, so it must not add a second point.
	key := idempotency.KeyOf(org, &coppicev1.MarkCommandRequest{RequestId: requestID, Session: session.GetId(), Command: command}).Stage("before " + session.GetId())
	for {
		if session, err = m.Wake(ctx, org, session.GetId(), true); err != nil {
			return err
		}
		_, _, err = m.Runner.Change(ctx, key, session.GetId(), func(p *lifecycle.Plan, session *store.Session) error {
			if !state.HasSandbox(session.GetState()) {
				return errFellAsleep
			}
			return m.planUndoPoint(ctx, p, session, command)
		})
		if !errors.Is(err, errFellAsleep) && (status.Code(err) != codes.FailedPrecondition || !m.hasJustCrashed(ctx, session)) {
			return rpc.Wrap(err, "command not run: the undo snapshot failed")
		}
	}
}

// hasJustCrashed waits long enough for the session's node to report a crash, and says whether it did.
func (m *Manager) hasJustCrashed(ctx context.Context, session *store.Session) bool {
	const reportTime = 10 * time.Second
	ctx, cancel := context.WithTimeout(ctx, reportTime)
	defer cancel()
	_, err := m.Store.AwaitSession(ctx, session.GetOrganisation(), session.GetId(), func(now *store.Session) bool {
		return now.GetState() == state.Failed || now.GetGeneration() != session.GetGeneration()
	})
	return err == nil
}

func (m *Manager) planUndoPoint(ctx context.Context, p *lifecycle.Plan, session *store.Session, command string) error {
	head, err := m.Snapshots.UnchangedHead(ctx, session)
	if err != nil {
		return err
	}
	// A point that an undo has returned to keeps the name of the command that was undone, so it is not reused.
	if head == nil || (head.GetSnapshot().GetBeforeCommand() != "" && head.GetSnapshot().GetId() != session.Record.GetUndoSnapshotId()) {
		return p.Snapshot(session, lifecycle.Take{Cause: coppicev1.SnapshotCause_SNAPSHOT_CAUSE_COMMAND, BeforeCommand: command})
	}
	// Commands that changed nothing are left out of the chain of points, so the next undo needs only its first two.
	previous, err := m.Store.SnapshotIfExists(ctx, session, head.GetUndoSnapshotId())
	if err != nil {
		return err
	}
	if snapshots.HasDisk(previous, head.GetInfo().GetDiskId()) {
		head.UndoSnapshotId = previous.GetUndoSnapshotId()
	}
	head.Snapshot.BeforeCommand, session.Record.UndoSnapshotId = command, head.GetSnapshot().GetId()
	p.Txn.PutSnapshot(head)
	p.Txn.PutSession(session)
	return nil
}

// Undo takes back the last command that changed the disk.
func (m *Manager) Undo(ctx context.Context, org string, req *coppicev1.UndoCommandRequest) (*coppicev1.UndoCommandResponse, error) {
	session, receipt, err := m.change(ctx, org, req, func(p *lifecycle.Plan, session *store.Session) error {
		target, err := m.undoTarget(ctx, session)
		if err != nil {
			return err
		}
		p.Receipt.StartedFrom = target.GetSnapshot()
		return p.Rollback(session, target, true)
	})
	if err != nil {
		return nil, err
	}
	return &coppicev1.UndoCommandResponse{Session: session, Snapshot: receipt.GetStartedFrom(), RedoSnapshotId: receipt.GetSnapshotId()}, nil
}

// undoTarget returns the newest undo point whose disk differs from the current one.
func (m *Manager) undoTarget(ctx context.Context, session *store.Session) (*recordv1.Snapshot, error) {
	current, err := m.Snapshots.CurrentDiskID(ctx, session)
	if err != nil {
		return nil, err
	}
	for id := session.Record.GetUndoSnapshotId(); id != ""; {
		point, err := m.Store.SnapshotIfExists(ctx, session, id)
		if err != nil {
			return nil, err
		}
		if point == nil {
			return nil, status.Errorf(codes.FailedPrecondition, "session %s no longer has the snapshot from before that command: roll back to a snapshot or a time instead", session.GetId())
		}
		if !snapshots.HasDisk(point, current) {
			return point, nil
		}
		id = point.GetUndoSnapshotId()
	}
	return nil, status.Errorf(codes.FailedPrecondition, "session %s has nothing to undo, as no command that ran with undo has changed its disk: roll back to a snapshot or a time instead", session.GetId())
}
