package lifecycle

import (
	"context"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const maxCommandBytes = 1024

// BeforeCommand makes the disk as it is now the point that an undo goes back to, if
// the session asks for that or forced is set. It wakes the session.
func (m *Manager) BeforeCommand(ctx context.Context, org, idOrName, requestID, command string, forced bool) error {
	session, err := m.store.Session(ctx, org, idOrName)
	if err != nil || (!forced && !session.GetUndo()) {
		return err
	}
	command = strings.ToValidUTF8(command[:min(len(command), maxCommandBytes)], "")
	// A repeated call starts nothing, so it must not leave a second point.
	req := newRequest(org, &coppicev1.MarkCommandRequest{RequestId: requestID, Session: session.GetId(), Command: command}).part("before " + session.GetId())
	for asleep := true; asleep && err == nil; {
		if session, err = m.Awake(ctx, org, session.GetId(), true); err != nil {
			return err
		}
		asleep = false
		_, _, err = m.change(ctx, req, session.GetId(), func(p *plan, session *store.Session) error {
			if asleep = !hasSandbox(session.GetState()); asleep {
				return errNotNow
			}
			return m.planUndoPoint(ctx, p, session, command)
		})
		if asleep = asleep || (status.Code(err) == codes.FailedPrecondition && m.hasJustCrashed(ctx, session)); asleep {
			err = nil
		}
	}
	return rpc.Wrap(err, "nothing was done, as it could not have been undone")
}

// hasJustCrashed gives a session's node the time to report a crash, and says whether it did.
func (m *Manager) hasJustCrashed(ctx context.Context, session *store.Session) bool {
	const reportTime = 10 * time.Second
	ctx, cancel := context.WithTimeout(ctx, reportTime)
	defer cancel()
	_, err := m.await(ctx, session.GetOrganisation(), session.GetId(), func(now *store.Session) bool {
		return now.GetState() == failed || now.GetGeneration() != session.GetGeneration()
	})
	return err == nil
}

func (m *Manager) planUndoPoint(ctx context.Context, p *plan, session *store.Session, command string) error {
	head, err := m.unchangedHead(ctx, session)
	if err != nil {
		return err
	}
	// A point that was gone back to keeps the name of the command that left it.
	if head == nil || (head.GetSnapshot().GetBeforeCommand() != "" && head.GetSnapshot().GetId() != session.Record.GetUndoSnapshotId()) {
		take := p.planTake(session, false, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_COMMAND)
		take.BeforeCommand = command
		p.begin(session, &recordv1.Operation{Kind: opSnapshot, Take: take})
		return nil
	}
	// Commands that changed nothing are left out of the chain, so that its first two
	// links are all that the next undo needs.
	previous, err := m.snapshotIfAny(ctx, session, head.GetUndoSnapshotId())
	if err != nil {
		return err
	}
	if sameDisk(previous, head.GetInfo().GetDiskId()) {
		head.UndoSnapshotId = previous.GetUndoSnapshotId()
	}
	head.Snapshot.BeforeCommand, session.Record.UndoSnapshotId = command, head.GetSnapshot().GetId()
	p.txn.PutSnapshot(head)
	p.txn.PutSession(session)
	return nil
}

// Undo takes back the last command that changed the disk.
func (m *Manager) Undo(ctx context.Context, org string, req *coppicev1.UndoCommandRequest) (*coppicev1.UndoCommandResponse, error) {
	session, receipt, err := m.change(ctx, newRequest(org, req), req.GetSession(), func(p *plan, session *store.Session) error {
		target, err := m.undoTarget(ctx, session)
		if err != nil {
			return err
		}
		p.receipt.StartedFrom = target.GetSnapshot()
		return m.planRollback(p, session, target, true)
	})
	if err != nil {
		return nil, err
	}
	return &coppicev1.UndoCommandResponse{Session: session.Session, Snapshot: receipt.GetStartedFrom(), RedoSnapshotId: receipt.GetSnapshotId()}, nil
}

// undoTarget passes over the commands since which the disk has not changed.
func (m *Manager) undoTarget(ctx context.Context, session *store.Session) (*recordv1.Snapshot, error) {
	present, err := m.presentDisk(ctx, session)
	if err != nil {
		return nil, err
	}
	for id := session.Record.GetUndoSnapshotId(); id != ""; {
		point, err := m.snapshotIfAny(ctx, session, id)
		if err != nil {
			return nil, err
		}
		if point == nil {
			return nil, status.Errorf(codes.FailedPrecondition, "session %s no longer has the snapshot from before that command: roll back to a snapshot or a time instead", session.GetId())
		}
		if !sameDisk(point, present) {
			return point, nil
		}
		id = point.GetUndoSnapshotId()
	}
	return nil, status.Errorf(codes.FailedPrecondition, "session %s has nothing to undo, as no command that ran with undo has changed its disk: roll back to a snapshot or a time instead", session.GetId())
}
