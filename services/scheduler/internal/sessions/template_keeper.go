package sessions

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/templatespec"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// fillTime is how long a template may take to make.
const fillTime = 6 * time.Hour

func defaultsOf(t *nodev1.Template) *coppicev1.TemplateDefaults {
	return &coppicev1.TemplateDefaults{
		Env: t.GetEnv(), User: t.GetUser(), Workdir: t.GetWorkdir(), StartArgs: t.GetStartArgs(), ReadyArgs: t.GetReadyArgs(), ReadyTimeout: t.GetReadyTimeout(),
		BuildEnv: t.GetBuildEnv(),
	}
}

// newKeeper records a keeper with no snapshot yet. Its disk is most like the node's template kin.
// Unless it is published, it is deleted soon after ctx ends.
func (m *Manager) newKeeper(ctx context.Context, org string, spec *coppicev1.TemplateSpec, d *coppicev1.TemplateDefaults, size *coppicev1.Size, kin string) (*store.Session, error) {
	if err := cmp.Or(m.CheckKeyRevoked(org), templatespec.CheckName(spec.GetName()), CheckEnv(d.GetEnv()), CheckEnv(d.GetBuildEnv()), CheckDeadline("delete", spec.GetDeleteTime())); err != nil {
		return nil, err
	}
	keeper := NewRecord(&coppicev1.Session{Organisation: org, State: state.Suspended, Size: size, DeleteTime: timestamppb.New(time.Now().Add(fillTime))})
	keeper.Record.Kept, keeper.Record.InBucket, keeper.Record.Lease = &recordv1.Kept{}, true, &recordv1.Lease{}
	keeper.Record.Template = &nodev1.Template{
		Digest: kin, Env: d.GetEnv(), User: d.GetUser(), Workdir: d.GetWorkdir(), StartArgs: d.GetStartArgs(), ReadyArgs: d.GetReadyArgs(), ReadyTimeout: d.GetReadyTimeout(),
		BuildEnv: d.GetBuildEnv(),
	}
	txn := m.Store.Begin(org)
	txn.PutSession(keeper)
	m.KeepAlive(ctx, keeper)
	return keeper, txn.Commit(ctx)
}

// Discard deletes a session that no caller has been given.
func (m *Manager) Discard(session *store.Session) {
	err := m.Delete(m.Jobs.Context(), session.GetOrganisation(), &coppicev1.DeleteSessionRequest{Session: session.GetId()})
	if err != nil && status.Code(err) != codes.NotFound {
		slog.Warn("could not remove a session that nobody has", "session", session.GetId(), "error", err)
	}
}

// ImportDisk returns a new keeper, whose disk is made of the layers that next returns until io.EOF.
func (m *Manager) ImportDisk(ctx context.Context, org string, spec *coppicev1.TemplateSpec, next func() (*coppicev1.ImportTemplateRequest, error)) (*store.Session, error) {
	size, err := FillSize(spec.GetSize(), DefaultSize(m.Defaults))
	if err != nil {
		return nil, err
	}
	base, noBase := m.Store.Template(ctx, templatespec.Base)
	node, err := m.Fleet.Place(fleet.Requirements{Size: size})
	if err := cmp.Or(err, noBase); err != nil {
		return nil, err
	}
	keeper, err := m.newKeeper(ctx, org, spec, spec.GetDefaults(), size, base.GetDigest())
	if err != nil {
		return nil, err
	}
	content := sha256.New()
	filled, err := m.keep(ctx, keeper, node.GetId(), nil, func(ref *nodev1.SnapshotRef) (info *nodev1.SnapshotInfo, err error) {
		err = m.Fleet.CallOnce(node.GetId(), func(conn *grpc.ClientConn) error {
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			stream, err := nodev1.NewSandboxServiceClient(conn).ImportSnapshot(ctx)
			if err != nil {
				return err
			}
			// After io.EOF from Send, it is CloseAndRecv that gives the reason.
			for err = stream.Send(&nodev1.ImportSnapshotRequest{Snapshot: ref, Size: size, Template: keeper.Record.GetTemplate()}); err == nil; {
				var part *coppicev1.ImportTemplateRequest
				if part, err = next(); err == nil {
					content.Write(part.GetData())
					err = stream.Send(&nodev1.ImportSnapshotRequest{Data: part.GetData(), EndOfLayer: part.GetEndOfLayer()})
				}
			}
			if !errors.Is(err, io.EOF) {
				return err
			}
			imported, err := stream.CloseAndRecv()
			info = imported.GetInfo()
			return err
		})
		return info, err
	})
	return m.seal(ctx, keeper, filled, spec, content.Sum(nil), err)
}

// CopySnapshot returns a new keeper, with a copy of a session's snapshot.
func (m *Manager) CopySnapshot(ctx context.Context, org string, req *coppicev1.CreateTemplateRequest) (*store.Session, error) {
	spec := req.GetSpec()
	source, err := m.Store.Session(ctx, org, req.GetSession())
	if err != nil {
		return nil, err
	}
	from, err := m.Store.Snapshot(ctx, source, req.GetSnapshot())
	if err != nil {
		return nil, err
	}
	size, err := FillSize(spec.GetSize(), from.GetInfo().GetSize())
	if err != nil {
		return nil, err
	}
	size.DiskBytes = max(size.GetDiskBytes(), from.GetInfo().GetSize().GetDiskBytes())
	inherited := templatespec.Override(defaultsOf(source.Record.GetTemplate()), &coppicev1.TemplateDefaults{Env: source.GetEnv()})
	defaults := templatespec.Override(inherited, spec.GetDefaults())
	keeper, err := m.newKeeper(ctx, org, spec, defaults, size, source.Record.GetTemplate().GetDigest())
	if err != nil {
		return nil, err
	}
	// Memory fits only the machine that it was saved on, and has had its start command.
	was := from.GetInfo().GetSize()
	diskOnly := spec.GetCold() || len(spec.GetDefaults().GetStartArgs()) > 0 || size.GetCpus() != was.GetCpus() || size.GetMemoryBytes() != was.GetMemoryBytes()
	filled, err := m.KeepCopy(ctx, keeper, source, from, diskOnly)
	return m.seal(ctx, keeper, filled, spec, []byte(from.GetSnapshot().GetId()), err)
}

// seal gives a keeper that has been filled its digest, and discards one that has not.
func (m *Manager) seal(ctx context.Context, keeper, filled *store.Session, spec *coppicev1.TemplateSpec, content []byte, err error) (*store.Session, error) {
	if err == nil {
		if !spec.GetCold() && !DescribeTemplate(filled).GetWarm() {
			// It is yet to be booted, and no two boots leave the same memory.
			content = append(content, keeper.GetId()...)
		}
		// It was decoded or built here, so it encodes.
		rest, _ := proto.MarshalOptions{Deterministic: true}.Marshal(
			&coppicev1.Template{Defaults: defaultsOf(keeper.Record.GetTemplate()), Size: keeper.GetSize(), Warm: DescribeTemplate(filled).GetWarm()})
		digest := fmt.Sprintf("%s%x", templatespec.DigestPrefix, sha256.Sum256(fmt.Appendf(nil, "%x %x", content, rest)))
		filled, err = m.Store.UpdateSession(ctx, keeper.GetOrganisation(), keeper.GetId(), func(_ *store.Txn, keeper *store.Session) error {
			keeper.TemplateDigest = digest
			return nil
		})
	}
	if err != nil {
		m.Discard(keeper)
	}
	return filled, err
}

// KeepCopy gives a keeper a copy of another session's snapshot.
func (m *Manager) KeepCopy(ctx context.Context, keeper, source *store.Session, from *recordv1.Snapshot, diskOnly bool) (*store.Session, error) {
	org, node, original := keeper.GetOrganisation(), from.GetNode(), source.SnapshotRef(from.GetSnapshot().GetId())
	if !m.Fleet.HasSnapshot(from) {
		other, err := m.Fleet.Place(fleet.Requirements{Size: keeper.GetSize(), Snapshot: from, DiskOnly: true})
		if err != nil {
			return nil, err
		}
		node = other.GetId()
		if err := m.Snapshots.Share(ctx, org, from, node); err != nil {
			return nil, err
		}
	}
	return m.keep(ctx, keeper, node, snapshots.Origin(source), func(ref *nodev1.SnapshotRef) (info *nodev1.SnapshotInfo, _ error) {
		err := m.Snapshots.WithKey(ctx, org, node, func() error {
			return m.Fleet.Call(ctx, node, func(node nodev1.SandboxServiceClient) error {
				copied, err := node.CopySnapshot(ctx,
					&nodev1.CopySnapshotRequest{From: original, To: ref, TemplateDigest: keeper.Record.GetTemplate().GetDigest(), DiskOnly: diskOnly})
				info = copied.GetInfo()
				return err
			})
		})
		return info, err
	})
}

// keep stores and records the snapshot that write makes on a node. It shares most with origin.
func (m *Manager) keep(ctx context.Context, keeper *store.Session, node string, origin *nodev1.SnapshotRef,
	write func(*nodev1.SnapshotRef) (*nodev1.SnapshotInfo, error),
) (*store.Session, error) {
	org, id := keeper.GetOrganisation(), ids.Snapshot.New()
	// First, so that deleting the keeper clears the node.
	keeper, err := m.Store.UpdateSession(ctx, org, keeper.GetId(), func(_ *store.Txn, keeper *store.Session) error {
		snapshots.AddHolder(keeper, node)
		return nil
	})
	if err != nil {
		return nil, err
	}
	info, err := write(keeper.SnapshotRef(id))
	if err != nil {
		return nil, err
	}
	// Retention keeps what a caller has asked for.
	snapshot := &recordv1.Snapshot{Node: node, Info: info, Snapshot: &coppicev1.Snapshot{
		Id: id, SessionId: keeper.GetId(), Name: "template-" + id, Cause: coppicev1.SnapshotCause_SNAPSHOT_CAUSE_REQUEST, CreateTime: timestamppb.Now(),
		Kind: coppicev1.SnapshotKind_SNAPSHOT_KIND_DISK, Durability: coppicev1.Durability_DURABILITY_STORED,
	}}
	if len(info.GetCompatibility()) > 0 {
		snapshot.Snapshot.Kind = coppicev1.SnapshotKind_SNAPSHOT_KIND_FULL
	}
	keeper.Record.Origin = origin
	if err := m.Snapshots.Upload(ctx, keeper, snapshot, false); err != nil {
		return nil, err
	}
	return m.Store.UpdateSession(ctx, org, keeper.GetId(), func(txn *store.Txn, keeper *store.Session) error {
		kept := keeper.Record.GetKept()
		if kept.DiskSnapshotId = cmp.Or(kept.GetDiskSnapshotId(), id); retention.Full(snapshot) {
			kept.WarmSnapshotId = id
		}
		keeper.HeadSnapshotId, keeper.StoredSnapshotId = id, id
		txn.PutSnapshot(snapshot)
		return nil
	})
}

// planFromKeeper starts a session from a template's memory if that fits and is of the
// installed runtime build, and else from its disk.
func (m *Manager) planFromKeeper(ctx context.Context, p *lifecycle.Plan, session, keeper *store.Session, boot bool) (*recordv1.Start, error) {
	size, kept := session.GetSize(), keeper.Record.GetKept()
	size.DiskBytes = max(size.GetDiskBytes(), keeper.GetSize().GetDiskBytes())
	from := func(snapshotID string, diskOnly bool) (*recordv1.Start, error) {
		snapshot, err := m.Store.Snapshot(ctx, keeper, snapshotID)
		if err != nil {
			return nil, err
		}
		session.Record.Origin = keeper.SnapshotRef(snapshotID)
		return p.Place(session, size, snapshot, diskOnly)
	}
	if !boot && kept.GetWarmSnapshotId() != "" && size.GetCpus() == keeper.GetSize().GetCpus() && size.GetMemoryBytes() == keeper.GetSize().GetMemoryBytes() {
		if start, err := from(kept.GetWarmSnapshotId(), false); status.Code(err) != codes.FailedPrecondition {
			return start, err
		}
	}
	return from(kept.GetDiskSnapshotId(), true)
}
