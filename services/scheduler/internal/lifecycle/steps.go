package lifecycle

import (
	"cmp"
	"context"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/state"
)

// step is one piece of an operation's work on a node. Its name labels metrics and spans.
type step struct {
	name string
	do   func(context.Context) error
}

// inOrder runs steps one after another, until one fails.
func (r *run) inOrder(ctx context.Context, steps ...step) error {
	for _, s := range steps {
		if err := r.measureStep(ctx, s); err != nil {
			return err
		}
	}
	return nil
}

// inParallel returns a step that runs two steps at once, and waits for both.
func (r *run) inParallel(a, b step) step {
	return step{a.name + " and " + b.name, func(ctx context.Context) error {
		first := make(chan error, 1)
		go func() { first <- r.measureStep(ctx, a) }()
		second := r.measureStep(ctx, b)
		return cmp.Or(<-first, second)
	}}
}

// pauseStep freezes the old sandbox, if there is one.
func (r *run) pauseStep() step {
	return step{"pause", func(ctx context.Context) error {
		if !state.HasSandbox(r.before.State) {
			return nil
		}
		err := r.Fleet.Call(ctx, r.old.node, func(node nodev1.SandboxServiceClient) error {
			_, err := node.PauseSandbox(ctx, &nodev1.PauseSandboxRequest{
				Ref: r.old.ref, Step: r.session.Record.GetStep(), IfIdleFor: r.op.GetIfIdleFor(), Next: r.nextOnSameNode(),
			})
			return err
		})
		switch code := status.Code(err); {
		case code == codes.Canceled && r.op.GetIfIdleFor() != nil && ctx.Err() == nil:
			return errNotIdle
		case code == codes.NotFound && r.op.GetTake() != nil:
			// Redis may have lost this operation's commit. The sandbox is then gone, and the next step finds its snapshot.
			return nil
		case code == codes.FailedPrecondition && r.op.GetDiskFallback():
			// The runtime cannot be frozen, but its disk can still be saved.
			return nil
		}
		return err
	}}
}

// nextOnSameNode describes the new sandbox, if the old one's node can launch it during the pause.
func (r *run) nextOnSameNode() *nodev1.WarmPool {
	start := r.op.GetStart()
	if r.trigger != state.Rollback || r.op.GetFailure() != "" || start.GetNode() != r.old.node {
		return nil
	}
	return &nodev1.WarmPool{TemplateDigest: r.session.Record.GetTemplate().GetDigest(), Size: start.GetSize(), Snapshot: start.GetSnapshot(), DiskOnly: start.GetDiskOnly()}
}

// resumeStep thaws the old sandbox.
func (r *run) resumeStep() step {
	return step{"resume", func(ctx context.Context) error {
		return r.Fleet.Call(ctx, r.old.node, func(node nodev1.SandboxServiceClient) error {
			reply, err := node.ResumeSandbox(ctx, &nodev1.ResumeSandboxRequest{Ref: r.old.ref, Step: r.session.Record.GetStep()})
			r.earlierTicks = reply.GetEarlierTicks()
			return err
		})
	}}
}

// takeStep takes the operation's snapshot, if it has one.
func (r *run) takeStep() step {
	return step{"take", func(ctx context.Context) error {
		_, err := r.take(ctx, isFull(r.op.GetTake()), false)
		return err
	}}
}

// take takes the operation's snapshot, if it has one. With diskFallback, memory that cannot be
// saved results in a disk snapshot, and memoryProblem says why.
func (r *run) take(ctx context.Context, full, diskFallback bool) (memoryProblem string, _ error) {
	if r.op.GetTake() == nil {
		return "", nil
	}
	snapshot := proto.CloneOf(r.op.GetTake())
	var reply *nodev1.TakeSnapshotResponse
	err := r.Fleet.Call(ctx, r.old.node, func(node nodev1.SandboxServiceClient) (err error) {
		reply, err = node.TakeSnapshot(ctx, &nodev1.TakeSnapshotRequest{
			Ref: r.old.ref, SnapshotId: snapshot.GetId(), Full: full, DiskFallback: diskFallback,
			ForFork:   snapshot.GetCause() == coppicev1.SnapshotCause_SNAPSHOT_CAUSE_FORK,
			Scheduled: snapshot.GetCause() == coppicev1.SnapshotCause_SNAPSHOT_CAUSE_SCHEDULE,
		})
		return err
	})
	if err != nil {
		return "", err
	}
	r.taken, r.earlierTicks = snapshots.NewRecord(r.old.node, reply.GetInfo(), snapshot), reply.GetEarlierTicks()
	return reply.GetMemoryError(), nil
}

func isFull(snapshot *coppicev1.Snapshot) bool {
	return snapshot.GetKind() == coppicev1.SnapshotKind_SNAPSHOT_KIND_FULL
}

// saveToStorage pauses the old sandbox, takes its snapshot and uploads it. If the memory could not
// be saved and the operation goes on without it, that becomes its loss. outcome completes "the session was".
func (r *run) saveToStorage(ctx context.Context, outcome string) error {
	var problem string
	take := step{"take", func(ctx context.Context) (err error) {
		problem, err = r.take(ctx, isFull(r.op.GetTake()), r.op.GetDiskFallback())
		return err
	}}
	upload := step{"upload", func(ctx context.Context) error {
		r.taken.Snapshot.Durability = coppicev1.Durability_DURABILITY_STORED
		return r.Snapshots.Upload(ctx, r.session, r.taken, false)
	}}
	if err := r.inOrder(ctx, r.pauseStep(), take, upload); err != nil && !r.findInStorage(ctx, err) {
		return err
	}
	if r.op.GetDiskFallback() && isFull(r.op.GetTake()) && !retention.Full(r.taken) {
		if problem != "" {
			problem = fmt.Sprintf(" (%.500s)", problem)
		}
		r.op.Loss = &coppicev1.Loss{Message: fmt.Sprintf("the session was %s with its disk alone, because its memory could not be saved%s. Its files were kept, and its processes were lost%s",
			outcome, problem, offerCheckpoint(r.session))}
	}
	return nil
}

// findInStorage looks for the operation's snapshot in the bucket, when the node is lost or no longer
// has the sandbox. If it is there, the operation was committed once and Redis has lost that write.
// An abort would then delete the only copy of the session's work.
func (r *run) findInStorage(ctx context.Context, failure error) bool {
	if status.Code(failure) != codes.NotFound && r.Fleet.Alive(r.old.node) {
		return false
	}
	saved, _ := r.Snapshots.ReadRecord(ctx, r.session.GetOrganisation(), r.session.GetId()) // If it cannot be read, the step has failed.
	taken := snapshots.ByID(saved.GetSnapshots())[r.op.GetTake().GetId()]
	if taken != nil {
		r.taken = taken
	}
	return taken != nil
}
