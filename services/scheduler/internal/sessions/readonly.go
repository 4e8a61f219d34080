package sessions

import (
	"cmp"
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/ids"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Disk is a state of a session's files: a snapshot, or else a temporary copy that the session's
// node makes of the live disk.
type Disk struct {
	// ID is the snapshot's or the copy's.
	ID       string
	Snapshot *recordv1.Snapshot
	// CopyOf is the sandbox whose disk still has the copy's content, if there is one.
	CopyOf *nodev1.SandboxRef
}

// DiskToRead is SnapshotToRead for a caller who may only read. It changes neither the session nor its history.
func (m *Manager) DiskToRead(ctx context.Context, org, idOrName, name string) (*store.Session, Disk, error) {
	session, err := m.Store.Session(ctx, org, idOrName)
	if err = cmp.Or(err, m.CheckKeyRevoked(org)); err != nil {
		return nil, Disk{}, err
	}
	if name != "" {
		named, err := m.Store.Snapshot(ctx, session, name)
		if status.Code(err) != codes.NotFound || !ids.DiskCopy.Is(name) {
			return session, Disk{ID: named.GetSnapshot().GetId(), Snapshot: named}, err
		}
	}
	if session, err = m.AwaitReadable(ctx, org, session.GetId(), false); err != nil {
		return nil, Disk{}, err
	}
	disk, err := m.currentDisk(ctx, session, name)
	return session, disk, err
}

// currentDisk finds the session's current files, or the copy that copyID names.
func (m *Manager) currentDisk(ctx context.Context, session *store.Session, copyID string) (Disk, error) {
	head, err := m.Store.Head(ctx, session)
	switch live := state.HasSandbox(session.GetState()); {
	case err != nil:
		return Disk{}, err
	case !live && copyID != "":
		return Disk{}, status.Errorf(codes.Aborted, "session %s was suspended while its files were being read: read them again", session.GetId())
	case !live && (head == nil || !m.Snapshots.Available(head)):
		// The caller would mistake an older snapshot for the current files.
		return Disk{}, status.Errorf(codes.FailedPrecondition, "the current files of session %s are out of reach: name one of its snapshots to read", session.GetId())
	case !live:
		return Disk{ID: head.GetSnapshot().GetId(), Snapshot: head}, nil
	case state.Of(session).PausedByNode():
		// The node did not flush the guest, so the disk may lack its last writes.
		return Disk{}, status.Errorf(codes.FailedPrecondition, "session %s was paused by its node (%s): name one of its snapshots to read", session.GetId(), session.GetStateReason())
	}
	current, err := m.Snapshots.CurrentDiskID(ctx, session)
	if err != nil {
		return Disk{}, err
	}
	if copyID == "" && snapshots.HasDisk(head, current) {
		return Disk{ID: head.GetSnapshot().GetId(), Snapshot: head}, nil
	}
	if id := ids.DiskCopy.For(current); copyID == "" || copyID == id {
		return Disk{ID: id, CopyOf: session.Sandbox()}, nil
	}
	return Disk{ID: copyID}, nil
}
