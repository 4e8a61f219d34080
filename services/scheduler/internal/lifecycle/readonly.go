package lifecycle

import (
	"cmp"
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/ids"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// This file serves the callers who can only read a session. Nothing in it writes a record.

// Settled returns a session once it runs or sleeps, and never wakes it. With untilRunning
// it also waits for somebody else to wake it.
func (m *Manager) Settled(ctx context.Context, org, idOrName string, untilRunning bool) (*store.Session, error) {
	session, err := m.await(ctx, org, idOrName, func(s *store.Session) bool {
		recovering := s.Record.GetRecovery() != nil && s.Record.GetRecovery().GetAttempts() < maxAttempts
		return m.barred(org) != nil || s.GetState() == running || (idle(s) && !recovering && (!untilRunning || s.GetState() == failed))
	})
	if err = cmp.Or(err, m.barred(org)); err == nil && session.GetState() == failed {
		err = forbidden("read", session)
	}
	return session, err
}

// Disk is a state of a session's files: a snapshot, or else a temporary copy that the
// session's node makes of the live disk.
type Disk struct {
	// ID is the snapshot's or the copy's.
	ID       string
	Snapshot *recordv1.Snapshot
	// CopyOf is the sandbox whose disk still has the copy's content, if there is one.
	CopyOf *nodev1.SandboxRef
}

// DiskToRead is Point without any change to the session or its history.
func (m *Manager) DiskToRead(ctx context.Context, org, idOrName, snapshot string) (*store.Session, Disk, error) {
	session, err := m.store.Session(ctx, org, idOrName)
	if err = cmp.Or(err, m.barred(org)); err != nil {
		return nil, Disk{}, err
	}
	if snapshot != "" {
		named, err := m.store.Snapshot(ctx, session, snapshot)
		if status.Code(err) != codes.NotFound || !ids.DiskCopy.Is(snapshot) {
			return session, Disk{ID: named.GetSnapshot().GetId(), Snapshot: named}, err
		}
	}
	if session, err = m.Settled(ctx, org, session.GetId(), false); err != nil {
		return nil, Disk{}, err
	}
	disk, err := m.currentDisk(ctx, session, snapshot)
	return session, disk, err
}

// currentDisk finds the session's files as they are now, or the copy that copyID names.
func (m *Manager) currentDisk(ctx context.Context, session *store.Session, copyID string) (Disk, error) {
	head, err := m.snapshotIfAny(ctx, session, session.GetHeadSnapshotId())
	switch live := hasSandbox(session.GetState()); {
	case err != nil:
		return Disk{}, err
	case !live && copyID != "":
		return Disk{}, status.Errorf(codes.Aborted, "session %s was suspended while its files were being read: read them again", session.GetId())
	case !live && (head == nil || !m.withinReach(head)):
		// An older snapshot would pass for the present files.
		return Disk{}, status.Errorf(codes.FailedPrecondition, "the present files of session %s are out of reach: name one of its snapshots to read", session.GetId())
	case !live:
		return Disk{ID: head.GetSnapshot().GetId(), Snapshot: head}, nil
	case held(session):
		// The node did not flush the guest, so the disk may lack its last writes.
		return Disk{}, status.Errorf(codes.FailedPrecondition, "session %s was paused by its node (%s): name one of its snapshots to read", session.GetId(), session.GetStateReason())
	}
	present, err := m.presentDisk(ctx, session)
	if err != nil {
		return Disk{}, err
	}
	if copyID == "" && sameDisk(head, present) {
		return Disk{ID: head.GetSnapshot().GetId(), Snapshot: head}, nil
	}
	if id := ids.DiskCopy.For(present); copyID == "" || copyID == id {
		return Disk{ID: id, CopyOf: session.Sandbox()}, nil
	}
	return Disk{ID: copyID}, nil
}
