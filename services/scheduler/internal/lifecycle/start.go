package lifecycle

import (
	"cmp"
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/arch"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/policies"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// This file plans, starts and records the new sandbox of any operation that has one.

// Place plans the session's next sandbox, from a snapshot or, if that is nil, from the built-in
// template. It uses none of the nodes to avoid.
func (p *Plan) Place(session *store.Session, size *coppicev1.Size, from *recordv1.Snapshot, diskOnly bool, avoid ...string) (*recordv1.Start, error) {
	r := p.runner
	if err := r.CheckKeyRevoked(session.GetOrganisation()); err != nil {
		return nil, err
	}
	if state.Of(session).Stranded() && r.Fleet.Alive(session.GetNode()) {
		return nil, errMayHaveWork(session)
	}
	start := &recordv1.Start{Size: proto.CloneOf(size), UndoSnapshotId: from.GetUndoSnapshotId(), RefusedBy: avoid}
	if snapshot := from.GetSnapshot(); snapshot != nil {
		start.Snapshot = session.SnapshotRef(snapshot.GetId())
		start.Snapshot.SessionId = snapshot.GetSessionId()
		start.DiskOnly = diskOnly || snapshot.GetKind() == coppicev1.SnapshotKind_SNAPSHOT_KIND_DISK
		if snapshot.GetCreateTime() != nil {
			start.Clock = timestamppb.New(state.SnapshotClock(from))
		}
	}
	// Memory can be restored only into a machine of the size that it was saved from.
	if saved := from.GetInfo().GetSize(); saved != nil && !start.GetDiskOnly() {
		start.Size.Cpus, start.Size.MemoryBytes = saved.GetCpus(), saved.GetMemoryBytes()
	}
	if err := r.chooseNode(session, start, from); err != nil {
		return nil, err
	}
	// This start writes a claim to the bucket. Note that, so that deleting the session also deletes the claim.
	if r.Fleet.Remote() && session.GetGeneration() > 0 && !state.HasSandbox(session.GetState()) {
		session.Record.InBucket = true
	}
	return start, nil
}

// errMayHaveWork is the error for replacing a sandbox whose node may still be able to save its work.
func errMayHaveWork(session *store.Session) error {
	return status.Errorf(codes.Unavailable, "node %s may still have the session's sandbox or its disk: repeat the request once it has reported and has room to save them", session.GetNode())
}

// chooseNode gives a start its node and its generation.
func (r *Runner) chooseNode(session *store.Session, start *recordv1.Start, from *recordv1.Snapshot) error {
	need := fleet.Requirements{
		Size: start.GetSize(), TemplateDigest: session.Record.GetTemplate().GetDigest(), Architecture: arch.Of(session.Record.GetTemplate().GetArchitecture()),
		Snapshot: from, DiskOnly: start.GetDiskOnly(), Avoid: start.GetRefusedBy(),
		// Otherwise a template's memory would keep new sessions on an old runtime build.
		InstalledOnly: session.GetGeneration() == 0 && session.GetParentSessionId() == "" && fleet.CanReboot(session.Record.GetTemplate()),
	}
	if state.HasSandbox(session.GetState()) {
		need.Home = session.GetNode()
	}
	node, err := r.Fleet.Place(need)
	if err != nil {
		return err
	}
	snapshots.AddHolder(session, node.GetId())
	session.Record.LastGeneration++
	start.Node, start.Isolation, start.Generation = node.GetId(), node.GetIsolation(), session.Record.GetLastGeneration()
	return nil
}

// startOptions says how an operation's new sandbox relates to earlier ones.
type startOptions struct {
	// continues means that the memory, if it is restored, is exactly the old sandbox's last state.
	// Output cursors then stay valid, and otherwise the session's epoch changes.
	continues bool
	// adopts means that a sandbox whose start Redis has lost is used in place of a new one.
	adopts bool
}

// startStep starts the new sandbox. If its node is full or lost, another node is tried.
func (r *run) startStep(options startOptions) step {
	return step{"start", func(ctx context.Context) error {
		start := r.op.GetStart()
		r.continues = options.continues && !start.GetDiskOnly()
		for {
			if r.Fleet.Remote() {
				if err := r.shareSnapshot(ctx); err != nil {
					return err
				}
				if err := r.claim(ctx, options.adopts); err != nil {
					return err
				}
			}
			refusal := r.startOnNode(ctx)
			if code := status.Code(refusal); code == codes.ResourceExhausted {
				refusal = fleet.NoCapacity(status.Convert(refusal).Message())
			} else if code != codes.Unavailable || !r.Fleet.LeaseExpired(start.GetNode()) {
				return refusal
			}
			from, err := r.startSnapshot(ctx)
			start.RefusedBy = append(start.RefusedBy, start.GetNode())
			if err != nil || r.chooseNode(r.session, start, from) != nil {
				return refusal
			}
			if err := r.write(ctx, r.newTxn()); err != nil {
				return err
			}
		}
	}}
}

func (r *run) startOnNode(ctx context.Context) error {
	start, next := r.op.GetStart(), newSandbox(r.session)
	rules, err := r.Policies.Rules(ctx, r.session)
	if err != nil {
		return err
	}
	call := func() error {
		return r.Fleet.Call(ctx, next.node, func(node nodev1.SandboxServiceClient) error {
			started, err := node.StartSandbox(ctx, &nodev1.StartSandboxRequest{
				Ref:          next.ref,
				Template:     r.session.Record.GetTemplate(),
				Size:         start.GetSize(),
				Session:      r.session.Session,
				Env:          r.session.GetEnv(),
				Snapshot:     start.GetSnapshot(),
				DiskOnly:     start.GetDiskOnly(),
				Placeholders: policies.Placeholders(r.session),
				Continues:    r.continues,
				Rules:        rules,
				Schedule:     r.session.GetSnapshotSchedule(),
				NodeUptime:   r.Fleet.Uptime(next.node),
			})
			if r.runtime = started.GetRuntimeDigest(); err == nil && start.GetPaused() {
				_, err = node.PauseSandbox(ctx, &nodev1.PauseSandboxRequest{Ref: next.ref, Step: r.session.Record.GetStep()})
			}
			return err
		})
	}
	if start.GetSnapshot() == nil {
		return call()
	}
	return r.Snapshots.WithKey(ctx, r.session.GetOrganisation(), next.node, call)
}

// startSnapshot returns the snapshot that the new sandbox starts from, if any.
func (r *run) startSnapshot(ctx context.Context) (*recordv1.Snapshot, error) {
	switch ref := r.op.GetStart().GetSnapshot(); {
	case ref == nil:
		return nil, nil
	case ref.GetSnapshotId() == r.op.GetTake().GetId():
		return r.taken, nil
	default:
		return r.Store.SnapshotOf(ctx, ref)
	}
}

// shareSnapshot uploads the snapshot that the new sandbox starts from, if it is on another node.
func (r *run) shareSnapshot(ctx context.Context) error {
	node := r.op.GetStart().GetNode()
	from, err := r.startSnapshot(ctx)
	switch {
	case from == nil || from.GetNode() == node:
		return err
	case from.GetSnapshot().GetSessionId() != r.session.GetId():
		return r.Snapshots.Share(ctx, r.session.GetOrganisation(), from, node)
	case retention.Stored(from):
		return nil
	}
	if err := r.Snapshots.Upload(ctx, r.session, from, false); err != nil {
		return err
	}
	if from.Snapshot.Durability = coppicev1.Durability_DURABILITY_STORED; from.GetSnapshot().GetId() == r.op.GetTake().GetId() {
		return nil // The commit records it.
	}
	txn := r.newTxn()
	txn.PutSnapshot(from)
	return r.write(ctx, txn)
}

// startedStatus is the status of a session whose new sandbox has started.
func (r *run) startedStatus() *state.Status {
	if r.op.GetStart().GetPaused() {
		return &state.Status{State: state.Paused, Pause: state.ByCaller, Reason: r.op.GetReason()}
	}
	return &state.Status{State: state.Running, Reason: r.op.GetReason()}
}

// recordStart makes the new sandbox the session's own.
func (r *run) recordStart(ctx context.Context, txn *store.Txn) error {
	if err := r.recordDetour(ctx, txn); err != nil {
		return err
	}
	session, start := r.session, r.op.GetStart()
	if session.GetGeneration() > 0 && !r.continues {
		session.Epoch++
	}
	session.Node, session.Isolation, session.Generation = start.GetNode(), start.GetIsolation(), start.GetGeneration()
	session.RuntimeDigest, session.Size = r.runtime, cmp.Or(start.GetSize(), session.GetSize())
	snapshots.ClearProblem(session)
	session.Record.Checkpoint = nil
	if start.GetSnapshot() != nil && !start.GetDiskOnly() {
		session.Record.Checkpoint = &recordv1.Checkpoint{Snapshot: start.GetSnapshot()}
	}
	if start.GetClock() != nil {
		state.SetClock(session, start.GetClock().AsTime())
	} else if r.taken != nil {
		state.SetClock(session, state.SnapshotClock(r.taken))
	}
	// A parent's or a template's snapshot is not part of the session's own history.
	session.HeadSnapshotId, session.Record.UndoSnapshotId = "", ""
	if start.GetSnapshot().GetSessionId() == session.GetId() {
		session.HeadSnapshotId, session.Record.UndoSnapshotId = start.GetSnapshot().GetSnapshotId(), start.GetUndoSnapshotId()
	}
	return nil
}

// recordDetour marks the head as left behind, if the session goes on from another snapshot.
func (r *run) recordDetour(ctx context.Context, txn *store.Txn) (err error) {
	head, target := r.taken, r.op.GetStart().GetSnapshot().GetSnapshotId()
	if r.session.GetHeadSnapshotId() == target {
		return nil
	}
	if head == nil {
		head, err = r.Store.Head(ctx, r.session)
	}
	if head != nil {
		head.Detour = &recordv1.Detour{Time: timestamppb.Now(), SnapshotId: target}
		txn.PutSnapshot(head)
	}
	return err
}

// applyRestart is applyResult for a restore, rollback or resize, which a caller has asked for.
func (r *run) applyRestart(ctx context.Context, txn *store.Txn, event coppicev1.EventType) error {
	if err := r.applyResult(ctx, txn, r.startedStatus()); err != nil {
		return err
	}
	if r.before.State == state.Failed {
		// The caller may have fixed the cause, so the count towards a crash loop starts again.
		r.session.Record.CrashTimes = nil
	}
	r.addEvent(txn, event, r.bootNote())
	return nil
}

// bootNote is the event's note for a boot from the disk, unless the operation's loss says the same.
func (r *run) bootNote() string {
	if r.op.GetStart().GetDiskOnly() && r.op.GetLoss() == nil {
		return "booted from the disk, so no process survived"
	}
	return ""
}
