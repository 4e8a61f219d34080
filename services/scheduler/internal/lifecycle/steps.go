package lifecycle

import (
	"context"
	"errors"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// pause freezes the session's sandbox, if it has one.
func (r *run) pause(ctx context.Context) error {
	if !hasSandbox(r.op.GetFrom()) {
		return nil
	}
	return r.fleet.Call(ctx, r.session.GetNode(), func(node nodev1.SandboxServiceClient) error {
		_, err := node.PauseSandbox(ctx, &nodev1.PauseSandboxRequest{Ref: r.session.Sandbox(), Step: r.session.Record.GetStep(), IfIdleFor: r.op.GetIfIdleFor()})
		if status.Code(err) == codes.Canceled && r.op.GetIfIdleFor() != nil && ctx.Err() == nil {
			return errNotIdle
		}
		// If Redis has lost the write that ended this operation, the sandbox is gone and the
		// snapshot is all there is. Taking it again finds that out.
		if status.Code(err) == codes.NotFound && r.op.GetTake() != nil {
			return nil
		}
		// A runtime that cannot even be frozen still has a disk to fall back to.
		if status.Code(err) == codes.FailedPrecondition && r.op.GetDiskFallback() {
			return nil
		}
		return err
	})
}

var errNotIdle = errors.New("the session was not idle after all, and its node has left it running")

// resume thaws the session's sandbox.
func (r *run) resume(ctx context.Context) error {
	return r.fleet.Call(ctx, r.session.GetNode(), func(node nodev1.SandboxServiceClient) error {
		_, err := node.ResumeSandbox(ctx, &nodev1.ResumeSandboxRequest{Ref: r.session.Sandbox(), Step: r.session.Record.GetStep()})
		return err
	})
}

// take takes the operation's snapshot, if it has one.
func (r *run) take(ctx context.Context) error {
	if r.op.GetTake() == nil {
		return nil
	}
	snapshot := proto.CloneOf(r.op.GetTake())
	return r.fleet.Call(ctx, r.session.GetNode(), func(node nodev1.SandboxServiceClient) error {
		request := &nodev1.TakeSnapshotRequest{
			Ref: r.session.Sandbox(), SnapshotId: snapshot.GetId(),
			Full:      snapshot.GetKind() == coppicev1.SnapshotKind_SNAPSHOT_KIND_FULL,
			Scheduled: snapshot.GetCause() == coppicev1.SnapshotCause_SNAPSHOT_CAUSE_SCHEDULE,
			// Memory that cannot be saved must not bar the way back. The files still are.
			DiskFallback: r.op.GetDiskFallback() || r.op.GetKind() == opRollback,
		}
		reply, err := node.TakeSnapshot(ctx, request)
		if code := status.Code(err); r.op.GetKind() == opRollback && (code == codes.FailedPrecondition || code == codes.ResourceExhausted) {
			// Nor must a full disk, or a crash just now.
			request.Full = false
			reply, err = node.TakeSnapshot(ctx, request)
		}
		if err == nil && len(reply.GetInfo().GetCompatibility()) == 0 && snapshot.GetKind() == coppicev1.SnapshotKind_SNAPSHOT_KIND_FULL {
			snapshot.Kind = coppicev1.SnapshotKind_SNAPSHOT_KIND_DISK
			r.fellBack(reply.GetMemoryProblem())
		}
		snapshot.CreateTime, snapshot.Pause, snapshot.Durability = reply.GetInfo().GetTime(), reply.GetInfo().GetPause(), coppicev1.Durability_DURABILITY_LOCAL
		snapshot.RuntimeDigest = reply.GetInfo().GetRuntimeDigest()
		r.taken = &recordv1.Snapshot{Snapshot: snapshot, Node: r.session.GetNode(), Info: reply.GetInfo()}
		return err
	})
}

// fellBack has a suspend or a move go on without the memory that it was to save.
func (r *run) fellBack(problem string) {
	if !r.op.GetDiskFallback() {
		return
	}
	done := "suspended"
	if r.op.GetStart() != nil {
		done, r.op.Start.DiskOnly = "moved to another node", true
	}
	if problem != "" {
		problem = fmt.Sprintf(" (%.500s)", problem)
	}
	r.op.Loss = &coppicev1.Loss{Message: fmt.Sprintf("the session was %s with its disk alone, because its memory could not be saved%s. Its files were kept, and its processes were lost%s",
		done, problem, offerCheckpoint(r.session))}
}

// upload stores the snapshot that was taken.
func (r *run) upload(ctx context.Context) error {
	r.taken.Snapshot.Durability = coppicev1.Durability_DURABILITY_STORED
	return r.uploadSnapshot(ctx, r.session, r.taken, false)
}

func (m *Manager) uploadSnapshot(ctx context.Context, session *store.Session, snapshot *recordv1.Snapshot, background bool) error {
	request := &nodev1.StoreSnapshotRequest{Snapshot: session.SnapshotRef(snapshot.GetSnapshot().GetId()), Background: background}
	if id := session.GetStoredSnapshotId(); id != "" {
		request.Relatives = append(request.Relatives, session.SnapshotRef(id))
	}
	if origin := originOf(session); origin != nil {
		request.Relatives = append(request.Relatives, origin)
	}
	err := m.WithKey(ctx, session.GetOrganisation(), snapshot.GetNode(), func() error {
		return m.fleet.Call(ctx, snapshot.GetNode(), func(node nodev1.SandboxServiceClient) error {
			_, err := node.StoreSnapshot(ctx, request)
			return err
		})
	})
	if err != nil || !m.fleet.Remote() {
		return err
	}
	// The node may have been given other storage since the session was placed.
	found, err := m.peers.Storage.Has(ctx, &snapshotterv1.HasRequest{Ref: imageRef(request.GetSnapshot())})
	if err == nil && !found.GetStored() {
		return status.Errorf(codes.NotFound, "the fleet's storage lacks what node %s has uploaded: the snapshot was deleted, or the node has other storage", snapshot.GetNode())
	}
	return err
}

// WithKey lets a node read and write an organisation's snapshots while do runs.
func (m *Manager) WithKey(ctx context.Context, org, node string, do func() error) error {
	if !m.fleet.Remote() {
		return do()
	}
	return m.store.WithKeyAccess(ctx, org, node, stepsTimeout, do)
}
