package lifecycle

import (
	"cmp"
	"context"

	"github.com/docker/go-units"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

func (m *Manager) usualSize() *coppicev1.Size {
	usual := m.defaults.DefaultSize
	return &coppicev1.Size{Cpus: usual.CPUs, MemoryBytes: uint64(usual.Memory), DiskBytes: uint64(usual.Disk)}
}

// fillSize is asked, rounded, with what it leaves out taken from otherwise.
func fillSize(asked, otherwise *coppicev1.Size) (*coppicev1.Size, error) {
	size := &coppicev1.Size{
		Cpus:        cmp.Or(asked.GetCpus(), otherwise.GetCpus()),
		MemoryBytes: wholeMiB(cmp.Or(asked.GetMemoryBytes(), otherwise.GetMemoryBytes())),
		DiskBytes:   wholeMiB(cmp.Or(asked.GetDiskBytes(), otherwise.GetDiskBytes())),
	}
	if size.GetMemoryBytes() < minMemory {
		return nil, status.Error(codes.InvalidArgument, "a session needs at least 128MiB of memory")
	}
	return size, nil
}

// planResize gives a session another size, by moving it to a new sandbox.
func (m *Manager) planResize(ctx context.Context, p *plan, session *store.Session, asked *coppicev1.Size, mayRestart bool) error {
	old := session.GetSize()
	size, err := fillSize(asked, old)
	if err != nil || proto.Equal(size, old) {
		return err
	}
	if size.GetDiskBytes() < old.GetDiskBytes() {
		return status.Errorf(codes.InvalidArgument, "the disk has %s, and can only grow", units.BytesSize(float64(old.GetDiskBytes())))
	}
	restart := size.GetCpus() != old.GetCpus() || size.GetMemoryBytes() != old.GetMemoryBytes()
	if restart && !mayRestart {
		return status.Error(codes.FailedPrecondition, "other processors or memory need a restart, which keeps the files and ends all processes: ask for one")
	}

	op := &recordv1.Operation{Kind: opResize}
	var from *recordv1.Snapshot
	switch {
	case hasSandbox(session.GetState()):
		op.Take = p.planTake(session, !restart, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_RESIZE)
		from = &recordv1.Snapshot{Snapshot: op.GetTake(), Node: session.GetNode(), UndoSnapshotId: session.Record.GetUndoSnapshotId()}
	case restart:
		if from, err = m.latest(ctx, session); err != nil {
			return err
		}
		if op.Loss, err = m.lossIfFailed(ctx, session, from, true); err != nil {
			return err
		}
	default:
		// The disk grows when the session next starts.
		session.Size = size
		p.txn.PutSession(session)
		_, err := m.fleet.Place(fleet.Requirements{Size: size})
		return err
	}
	if op.Start, err = m.planStart(session, size, from, restart); err != nil {
		return err
	}
	p.receipt.ProcessesRestarted = restart
	p.begin(session, op)
	return nil
}
