package templates

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/arch"
	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/templatename"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/sessions"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// maxBuildTime is how long a build may take, even if it keeps renewing its lease.
const maxBuildTime = 6 * time.Hour

// Request is a request to build a template.
type Request struct {
	Org string
	// Actor is the id of the caller's key.
	Actor string
	Spec  *coppicev1.TemplateSpec
	// AwaitReady returns once a session that was booted from the new disk is ready to have its memory saved.
	AwaitReady func(context.Context, *store.Session) error
	// WarmUp has that session run a command that does nothing.
	WarmUp func(context.Context, *store.Session)
}

// source is what a template is built from.
type source struct {
	config *nodev1.Template
	size   *coppicev1.Size
	// addDisk gives the draft its first snapshot, and returns bytes that identify its content.
	addDisk func(draft *store.Template) (content []byte, err error)
}

// build writes a draft, fills it and publishes it. A draft that is not published is deleted.
func (m *Manager) build(ctx context.Context, req Request, from source) (*coppicev1.Template, error) {
	draft, err := m.newDraft(ctx, req, from)
	if err != nil {
		return nil, err
	}
	defer m.deleteIfDraft(draft.GetOrganisation(), draft.GetId())
	leased, release := context.WithCancel(ctx)
	defer release()
	go m.renewLease(leased, draft.GetOrganisation(), draft.GetId())

	content, err := from.addDisk(draft)
	if err != nil {
		return nil, err
	}
	needsBoot := !req.Spec.GetCold() && draft.GetMemory() == nil
	if needsBoot {
		// No two boots leave the same memory, so the digest must differ from every other.
		content = append(content, draft.GetId()...)
	}
	digest := digestOf(draft, content)
	if needsBoot {
		draft.Digest = digest
		if err := m.addMemory(ctx, req, draft); err != nil {
			return nil, err
		}
	}
	return m.publish(ctx, draft, digest, req.Spec)
}

func (m *Manager) newDraft(ctx context.Context, req Request, from source) (*store.Template, error) {
	err := cmp.Or(
		m.CheckKeyRevoked(req.Org), templatename.Check(req.Spec.GetName()),
		sessions.CheckEnv(from.config.GetEnv()), sessions.CheckEnv(from.config.GetBuildEnv()), sessions.CheckDeadline("delete", req.Spec.GetDeleteTime()),
	)
	if err != nil {
		return nil, err
	}
	if asked, has := req.Spec.GetArchitecture(), from.config.GetArchitecture(); asked != "" && asked != has {
		return nil, status.Errorf(codes.InvalidArgument, "the template cannot be for %s, since what it is made from is for %s", asked, has)
	}
	if err := m.Store.AwaitMigration(ctx); err != nil {
		return nil, err
	}
	now := time.Now()
	draft := store.NewTemplate(&recordv1.OrganisationTemplate{
		Id: ids.Session.New(), Organisation: req.Org, Size: from.size, Config: from.config,
		CreateTime: timestamppb.New(now), DeleteTime: timestamppb.New(now.Add(maxBuildTime)), Lease: newLease(now),
	})
	txn := m.Store.Begin(req.Org)
	txn.PutTemplate(draft)
	return draft, txn.Commit(ctx)
}

func (m *Manager) deleteIfDraft(org, id string) {
	_, err := m.Store.UpdateTemplate(m.Jobs.Context(), org, id, func(txn *store.Txn, template *store.Template) {
		if template.GetLease() != nil {
			txn.DeleteTemplate(template)
		}
	})
	if err != nil && status.Code(err) != codes.NotFound {
		slog.Warn("could not delete an unfinished template before its lease expires", "template", id, "error", err)
	}
}

// digestOf must give the same result in every release, or builds would stop finding identical templates.
func digestOf(draft *store.Template, content []byte) string {
	identity := &coppicev1.Template{Defaults: defaultsOf(draft.GetConfig()), Size: draft.GetSize(), Warm: draft.GetMemory() != nil}
	if architecture := draft.GetConfig().GetArchitecture(); architecture != arch.AMD64 {
		identity.Architecture = architecture
	}
	// Every field was decoded from a request or a record, so encoding cannot fail.
	settings, _ := proto.MarshalOptions{Deterministic: true}.Marshal(identity)
	return fmt.Sprintf("%s%x", templatename.DigestPrefix, sha256.Sum256(fmt.Appendf(nil, "%x %x", content, settings)))
}

// addMemory boots the draft's disk in a temporary session, and copies a full snapshot of that once it is ready.
func (m *Manager) addMemory(ctx context.Context, req Request, draft *store.Template) error {
	never := durationpb.New(0)
	session, err := m.Sessions.CreateFrom(ctx, draft, req.Actor, &coppicev1.CreateSessionRequest{
		Template: req.Spec.GetName(), Egress: req.Spec.GetEgress(), Ephemeral: true,
		SnapshotSchedule: &coppicev1.SnapshotSchedule{DiskInterval: never, FullInterval: never, UploadInterval: never},
		IdlePolicy:       &coppicev1.IdlePolicy{PauseAfter: never, SuspendAfter: never},
	})
	if err != nil {
		return err
	}
	m.Sessions.KeepAlive(ctx, session)
	defer m.deleteSession(session)
	if err := req.AwaitReady(ctx, session); err != nil {
		return err
	}
	snapshot, err := m.takeFullSnapshot(ctx, session)
	if err == nil && snapshot.GetInfo().GetGuestKernel() {
		// A virtual machine loads its memory on demand. Restoring it once shows its driver which pages to read ahead.
		point := &coppicev1.RollbackSessionRequest_Snapshot{Snapshot: snapshot.GetSnapshot().GetId()}
		if _, err = m.Sessions.Rollback(ctx, req.Org, &coppicev1.RollbackSessionRequest{Session: session.GetId(), Point: point}); err == nil {
			req.WarmUp(ctx, session)
			snapshot, err = m.takeFullSnapshot(ctx, session)
		}
	}
	if err != nil {
		return err
	}
	return m.copySnapshot(ctx, draft, snapshot, &nodev1.CopySnapshotRequest{})
}

func (m *Manager) takeFullSnapshot(ctx context.Context, session *store.Session) (*recordv1.Snapshot, error) {
	taken, err := m.Sessions.Snapshot(ctx, session.GetOrganisation(), &coppicev1.CreateSnapshotRequest{Session: session.GetId(), Kind: coppicev1.SnapshotKind_SNAPSHOT_KIND_FULL})
	if err != nil {
		return nil, err
	}
	return m.Store.Snapshot(ctx, session, taken.GetId())
}

func (m *Manager) deleteSession(session *store.Session) {
	err := m.Sessions.Delete(m.Jobs.Context(), session.GetOrganisation(), &coppicev1.DeleteSessionRequest{Session: session.GetId()})
	if err != nil && status.Code(err) != codes.NotFound {
		slog.Warn("could not delete a build's session before its lease expires", "session", session.GetId(), "error", err)
	}
}

// addSnapshot has write make a snapshot on a node, uploads it, and adds it to the draft. relatives
// are stored snapshots with much the same content, which need not be read or uploaded again.
func (m *Manager) addSnapshot(ctx context.Context, draft *store.Template, node string, relatives []*nodev1.SnapshotRef,
	write func(*nodev1.SnapshotRef) (*nodev1.SnapshotInfo, error),
) error {
	if err := m.Store.AddTemplateNode(ctx, draft, node); err != nil {
		return err
	}
	ref := draft.SnapshotRef(ids.Snapshot.New())
	info, err := write(ref)
	if err != nil {
		return err
	}
	snapshot := &recordv1.TemplateSnapshot{Id: ref.GetSnapshotId(), Node: node, Info: info, CreateTime: timestamppb.Now()}
	upload := &nodev1.StoreSnapshotRequest{Snapshot: ref}
	if disk := draft.GetDisk(); disk != nil {
		upload.Relatives = append(upload.Relatives, draft.SnapshotRef(disk.GetId()))
	}
	upload.Relatives = append(upload.Relatives, relatives...)
	if err := m.Snapshots.UploadFrom(ctx, node, upload); err != nil {
		return err
	}
	updated, err := m.Store.UpdateTemplate(ctx, draft.GetOrganisation(), draft.GetId(), func(txn *store.Txn, template *store.Template) {
		template.Disk, template.LayersDigest = cmp.Or(template.GetDisk(), snapshot), draft.GetLayersDigest()
		// Only memory has compatibility requirements.
		if len(info.GetCompatibility()) > 0 {
			template.Memory = snapshot
		}
		txn.PutTemplate(template)
	})
	if err == nil {
		*draft = *updated
	}
	return err
}
