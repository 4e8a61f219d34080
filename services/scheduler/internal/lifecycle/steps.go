package lifecycle

import (
	"context"
	"errors"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// start starts the operation's new sandbox.
func (r *run) start(ctx context.Context) error {
	start := r.op.GetStart()
	rules, err := r.rules(ctx, r.session)
	if err != nil {
		return err
	}
	return r.fleet.Call(ctx, start.GetNode(), func(node nodev1.SandboxServiceClient) error {
		_, err := node.StartSandbox(ctx, &nodev1.StartSandboxRequest{
			Ref:      startedRef(r.session, start),
			Template: r.session.Record.GetTemplate(),
			Size:     start.GetSize(),
			Env:      r.session.GetEnv(),
			Snapshot: start.GetSnapshot(),
			DiskOnly: start.GetDiskOnly(),
			Rules:    rules,
			Schedule: r.session.GetSnapshotSchedule(),
		})
		return err
	})
}

func startedRef(session *store.Session, start *recordv1.Start) *nodev1.SandboxRef {
	ref := session.Sandbox()
	ref.Generation = start.GetGeneration()
	return ref
}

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
		request := &nodev1.TakeSnapshotRequest{Ref: r.session.Sandbox(), SnapshotId: snapshot.GetId(), Full: snapshot.GetKind() == coppicev1.SnapshotKind_SNAPSHOT_KIND_FULL}
		reply, err := node.TakeSnapshot(ctx, request)
		if r.op.GetKind() == opRollback {
			// Memory that cannot be saved must not bar the way back. The files still are.
			if code := status.Code(err); code == codes.FailedPrecondition || code == codes.ResourceExhausted {
				request.Full = false
				reply, err = node.TakeSnapshot(ctx, request)
			}
			if len(reply.GetInfo().GetCompatibility()) == 0 && err == nil {
				snapshot.Kind = coppicev1.SnapshotKind_SNAPSHOT_KIND_DISK
			}
		}
		snapshot.CreateTime, snapshot.Pause, snapshot.Durability = reply.GetInfo().GetTime(), reply.GetInfo().GetPause(), coppicev1.Durability_DURABILITY_LOCAL
		r.taken = &recordv1.Snapshot{Snapshot: snapshot, Node: r.session.GetNode(), Info: reply.GetInfo()}
		return err
	})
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
	if id := session.GetParentSnapshotId(); id != "" {
		request.Relatives = append(request.Relatives,
			&nodev1.SnapshotRef{Organisation: session.GetOrganisation(), SessionId: session.GetParentSessionId(), SnapshotId: id})
	}
	return m.fleet.Call(ctx, snapshot.GetNode(), func(node nodev1.SandboxServiceClient) error {
		_, err := node.StoreSnapshot(ctx, request)
		return err
	})
}
