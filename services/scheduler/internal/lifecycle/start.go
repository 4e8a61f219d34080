package lifecycle

import (
	"context"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// planStart places the session's next sandbox, on none of the nodes to avoid.
func (m *Manager) planStart(session *store.Session, size *coppicev1.Size, from *recordv1.Snapshot, diskOnly bool, avoid ...string) (*recordv1.Start, error) {
	if err := m.barred(session.GetOrganisation()); err != nil {
		return nil, err
	}
	if session.Record.GetStranded() && m.fleet.Alive(session.GetNode()) {
		return nil, mayStillHave(session)
	}
	start := &recordv1.Start{Size: proto.CloneOf(size), UndoSnapshotId: from.GetUndoSnapshotId(), RefusedBy: avoid}
	if snapshot := from.GetSnapshot(); snapshot != nil {
		start.Snapshot = session.SnapshotRef(snapshot.GetId())
		start.Snapshot.SessionId = snapshot.GetSessionId()
		start.DiskOnly = diskOnly || snapshot.GetKind() == coppicev1.SnapshotKind_SNAPSHOT_KIND_DISK
		if snapshot.GetCreateTime() != nil {
			start.Clock = timestamppb.New(snapshotClock(from))
		}
	}
	// Memory fits only the machine that it was saved on.
	if was := from.GetInfo().GetSize(); was != nil && !start.GetDiskOnly() {
		start.Size.Cpus, start.Size.MemoryBytes = was.GetCpus(), was.GetMemoryBytes()
	}
	if err := m.place(session, start, from); err != nil {
		return nil, err
	}
	// This start will be claimed in storage, and a claim is removed with the dossier.
	if m.fleet.Remote() && session.GetGeneration() > 0 && !hasSandbox(session.GetState()) {
		session.Record.Filed = true
	}
	return start, nil
}

// mayStillHave refuses a sandbox in the place of one whose work can still be saved.
func mayStillHave(session *store.Session) error {
	return status.Errorf(codes.Unavailable, "node %s may still have the session's sandbox or its disk: repeat the request once it has reported and has room to save them", session.GetNode())
}

// place gives a start a node and a generation.
func (m *Manager) place(session *store.Session, start *recordv1.Start, from *recordv1.Snapshot) error {
	need := fleet.Requirements{
		Size: start.GetSize(), TemplateDigest: session.Record.GetTemplate().GetDigest(),
		Snapshot: from, DiskOnly: start.GetDiskOnly(), Avoid: start.GetRefusedBy(),
		// A template's memory must not keep new sessions on an old build.
		InstalledOnly: session.GetGeneration() == 0 && session.GetParentSessionId() == "",
	}
	if hasSandbox(session.GetState()) {
		need.Home = session.GetNode()
	}
	node, err := m.fleet.Place(need)
	if err != nil {
		return err
	}
	noteNode(session, node.GetId())
	session.Record.LastGeneration++
	start.Node, start.Isolation, start.Generation = node.GetId(), node.GetIsolation(), session.Record.GetLastGeneration()
	return nil
}

// noteNode comes before a node may get any of a session's snapshots, so that they are
// removed from it whatever fails.
func noteNode(session *store.Session, node string) {
	if !slices.Contains(session.Record.GetNodes(), node) {
		session.Record.Nodes = append(session.Record.Nodes, node)
	}
}

// start starts the operation's new sandbox, on another node if its own is full or lost.
func (r *run) start(ctx context.Context) error {
	for start := r.op.GetStart(); ; {
		if r.fleet.Remote() {
			if err := r.deliver(ctx); err != nil {
				return err
			}
			if err := r.claim(ctx); err != nil {
				return err
			}
		}
		refusal := r.startOnNode(ctx)
		if code := status.Code(refusal); code == codes.ResourceExhausted {
			refusal = fleet.NoCapacity(status.Convert(refusal).Message())
		} else if code != codes.Unavailable || !r.fleet.LeaseExpired(start.GetNode()) {
			return refusal
		}
		from, err := r.origin(ctx)
		start.RefusedBy = append(start.RefusedBy, start.GetNode())
		if err != nil || r.place(r.session, start, from) != nil {
			return refusal
		}
		if err := r.commit(ctx, r.store.Begin(r.session.GetOrganisation())); err != nil {
			return err
		}
	}
}

func (r *run) startOnNode(ctx context.Context) error {
	start := r.op.GetStart()
	rules, err := r.rules(ctx, r.session)
	if err != nil {
		return err
	}
	call := func() error {
		return r.fleet.Call(ctx, start.GetNode(), func(node nodev1.SandboxServiceClient) error {
			started, err := node.StartSandbox(ctx, &nodev1.StartSandboxRequest{
				Ref:          startedRef(r.session, start),
				Template:     r.session.Record.GetTemplate(),
				Size:         start.GetSize(),
				Session:      r.session.Session,
				Env:          r.session.GetEnv(),
				Snapshot:     start.GetSnapshot(),
				DiskOnly:     start.GetDiskOnly(),
				Placeholders: Placeholders(r.session),
				Continues:    r.continues(),
				Rules:        rules,
				Schedule:     r.session.GetSnapshotSchedule(),
				NodeUptime:   r.fleet.Uptime(start.GetNode()),
			})
			if r.runtime = started.GetRuntimeDigest(); err == nil && start.GetPaused() {
				_, err = node.PauseSandbox(ctx, &nodev1.PauseSandboxRequest{Ref: startedRef(r.session, start), Step: r.session.Record.GetStep()})
			}
			return err
		})
	}
	if start.GetSnapshot() == nil {
		return call()
	}
	return r.WithKey(ctx, r.session.GetOrganisation(), start.GetNode(), call)
}

// continues reports whether the new sandbox goes on where the last one left off.
func (r *run) continues() bool {
	kind := r.op.GetKind()
	return !r.op.GetStart().GetDiskOnly() && (kind == opResize || kind == opMove || (kind == opRestore && r.op.GetFrom() == suspended))
}

func startedRef(session *store.Session, start *recordv1.Start) *nodev1.SandboxRef {
	ref := session.Sandbox()
	ref.Generation = start.GetGeneration()
	return ref
}

// origin is the snapshot that the new sandbox starts from, if any.
func (r *run) origin(ctx context.Context) (*recordv1.Snapshot, error) {
	switch ref := r.op.GetStart().GetSnapshot(); {
	case ref == nil:
		return nil, nil
	case ref.GetSnapshotId() == r.op.GetTake().GetId():
		return r.taken, nil
	default:
		return r.store.SnapshotOf(ctx, ref)
	}
}

// deliver stores the snapshot that the new sandbox starts from, if another node has it.
func (r *run) deliver(ctx context.Context) error {
	node := r.op.GetStart().GetNode()
	from, err := r.origin(ctx)
	if from == nil || from.GetNode() == node {
		return err
	}
	if owner := from.GetSnapshot().GetSessionId(); owner != r.session.GetId() {
		return r.lend(ctx, r.session.GetOrganisation(), owner, from, node)
	}
	if retention.Stored(from) {
		return nil
	}
	if err := r.uploadSnapshot(ctx, r.session, from, false); err != nil {
		return err
	}
	if from.Snapshot.Durability = coppicev1.Durability_DURABILITY_STORED; from.GetSnapshot().GetId() == r.op.GetTake().GetId() {
		return nil
	}
	txn := r.store.Begin(r.session.GetOrganisation())
	txn.PutSnapshot(from)
	return r.commit(ctx, txn)
}

// lend readies a parent's snapshot for a fork on a node, which will keep a copy of it.
func (m *Manager) lend(ctx context.Context, org, parentID string, snapshot *recordv1.Snapshot, node string) error {
	parent, err := m.edit(ctx, org, parentID, func(_ *store.Txn, parent *store.Session) error {
		noteNode(parent, node)
		return nil
	})
	if err == nil && !retention.Stored(snapshot) {
		_, err = m.storeSnapshot(ctx, parent, snapshot, false)
	}
	return err
}
