package templates

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/templatename"
	"github.com/coppice/coppice/internal/templatespec"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/sessions"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Layers returns the next part of an image's layers, or io.EOF after the last.
type Layers func() (*coppicev1.ImportTemplateRequest, error)

// FromLayers builds a template from an image's layers, which a node unpacks onto a new disk.
func (m *Manager) FromLayers(ctx context.Context, req Request, next Layers) (*coppicev1.Template, error) {
	size, err := sessions.FillSize(req.Spec.GetSize(), m.DefaultSize)
	if err != nil {
		return nil, err
	}
	base, noBase := m.Store.BuiltInTemplate(ctx, req.Spec.GetArchitecture())
	node, err := m.Fleet.Place(fleet.Requirements{Size: size, Architecture: cmp.Or(req.Spec.GetArchitecture(), base.GetArchitecture())})
	// Nodes supply the built-in template. If it is missing, the more useful error is that there is no node.
	if err := cmp.Or(err, noBase); err != nil {
		return nil, err
	}
	config := configOf(req.Spec.GetDefaults(), base)
	return m.build(ctx, req, source{config: config, size: size, addDisk: func(draft *store.Template) ([]byte, error) {
		content := sha256.New()
		err := m.addSnapshot(ctx, draft, node.GetId(), nil, func(ref *nodev1.SnapshotRef) (info *nodev1.SnapshotInfo, err error) {
			err = m.Fleet.CallOnce(node.GetId(), func(conn *grpc.ClientConn) (err error) {
				info, err = sendLayers(ctx, conn, &nodev1.ImportSnapshotRequest{Snapshot: ref, Size: size, Template: config}, next, content)
				return err
			})
			draft.LayersDigest = content.Sum(nil)
			return info, err
		})
		return content.Sum(nil), err
	}})
}

// sendLayers streams layers to a node, and copies their bytes to content.
func sendLayers(ctx context.Context, conn *grpc.ClientConn, header *nodev1.ImportSnapshotRequest, next Layers, content io.Writer) (*nodev1.SnapshotInfo, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := nodev1.NewSandboxServiceClient(conn).ImportSnapshot(ctx)
	if err != nil {
		return nil, err
	}
	for err = stream.Send(header); err == nil; {
		var part *coppicev1.ImportTemplateRequest
		if part, err = next(); err == nil {
			_, _ = content.Write(part.GetData())
			err = stream.Send(&nodev1.ImportSnapshotRequest{Data: part.GetData(), EndOfLayer: part.GetEndOfLayer()})
		}
	}
	// Send also returns io.EOF if the node has failed, and CloseAndRecv then gives the reason.
	if !errors.Is(err, io.EOF) {
		return nil, err
	}
	imported, err := stream.CloseAndRecv()
	return imported.GetInfo(), err
}

// FromSnapshot builds a template from a copy of a session's snapshot. previous, which is optional,
// names a template that was made from an earlier one.
func (m *Manager) FromSnapshot(ctx context.Context, req Request, sessionIDOrName, snapshotIDOrName, previous string) (*coppicev1.Template, error) {
	session, err := m.Store.Session(ctx, req.Org, sessionIDOrName)
	if err != nil {
		return nil, err
	}
	snapshot, err := m.Store.Snapshot(ctx, session, snapshotIDOrName)
	if err != nil {
		return nil, err
	}
	spec, original := req.Spec, snapshot.GetInfo().GetSize()
	size, err := sessions.FillSize(spec.GetSize(), original)
	if err != nil {
		return nil, err
	}
	size.DiskBytes = max(size.GetDiskBytes(), original.GetDiskBytes())
	inherited := templatespec.Override(defaultsOf(session.Record.GetTemplate()), &coppicev1.TemplateDefaults{Env: session.GetEnv()})
	config := configOf(templatespec.Override(inherited, spec.GetDefaults()), session.Record.GetTemplate())
	// Saved memory restores only at the size that it had, and cannot run a new start command.
	diskOnly := spec.GetCold() || len(spec.GetDefaults().GetStartArgs()) > 0 ||
		size.GetCpus() != original.GetCpus() || size.GetMemoryBytes() != original.GetMemoryBytes()
	relatives, err := m.relativesOf(ctx, session, previous)
	if err != nil {
		return nil, err
	}
	return m.build(ctx, req, source{config: config, size: size, addDisk: func(draft *store.Template) ([]byte, error) {
		return []byte(snapshot.GetSnapshot().GetId()), m.copySnapshot(ctx, draft, snapshot, &nodev1.CopySnapshotRequest{DiskOnly: diskOnly}, relatives...)
	}})
}

// relativesOf lists the stored snapshots that are most like a session's, nearest first.
func (m *Manager) relativesOf(ctx context.Context, session *store.Session, previous string) (relatives []*nodev1.SnapshotRef, _ error) {
	if previous != "" {
		template, err := m.Store.OwnTemplate(ctx, session.GetOrganisation(), templatename.Canonical(previous))
		if err == nil {
			relatives = append(relatives, template.SnapshotRef(template.GetDisk().GetId()))
		} else if status.Code(err) != codes.NotFound {
			return nil, err
		}
	}
	if origin := snapshots.Origin(session); origin != nil {
		relatives = append(relatives, origin)
	}
	return relatives, nil
}

// FromTemplate builds a template from a copy of another's disk. The copy is a snapshot of its
// own, so that either can be deleted without the other.
func (m *Manager) FromTemplate(ctx context.Context, req Request, nameOrDigest string) (*coppicev1.Template, error) {
	original, err := m.Store.Template(ctx, req.Org, nameOrDigest)
	if err != nil {
		return nil, err
	}
	disk, fallback := original.GetDisk(), proto.CloneOf(m.DefaultSize)
	fallback.DiskBytes = max(fallback.GetDiskBytes(), original.GetSize().GetDiskBytes())
	size, err := sessions.FillSize(req.Spec.GetSize(), fallback)
	switch {
	case err != nil:
		return nil, err
	case original.BuiltIn():
		return nil, cannotCopy("it is built in")
	case disk.GetInfo().GetGuestKernel():
		return nil, cannotCopy("a guest's kernel has written its disk")
	case disk.GetInfo().GetSize().GetDiskBytes() > size.GetDiskBytes():
		return nil, cannotCopy("its disk is larger")
	}
	config := configOf(req.Spec.GetDefaults(), original.GetConfig())
	return m.build(ctx, req, source{config: config, size: size, addDisk: func(draft *store.Template) ([]byte, error) {
		content, request := []byte(original.GetDigest()), &nodev1.CopySnapshotRequest{Scrub: true, DiskBytes: size.GetDiskBytes()}
		// An import also makes the working directory. With the same one, the copy is what importing
		// the layers again would give, so it gets that digest. Nothing on it has been deleted.
		if layers := original.GetLayersDigest(); layers != nil && config.GetWorkdir() == original.GetConfig().GetWorkdir() &&
			size.GetDiskBytes() == original.GetSize().GetDiskBytes() {
			content, draft.LayersDigest, request = slices.Clone(layers), layers, &nodev1.CopySnapshotRequest{DiskOnly: true}
		}
		return content, m.copySnapshot(ctx, draft, original.Snapshot(disk), request, original.SnapshotRef(disk.GetId()))
	}})
}

func cannotCopy(why string) error {
	return status.Error(codes.Unimplemented, "the template cannot be copied, because "+why)
}

// copySnapshot adds a copy of a snapshot to a draft. request says what to leave out. The copy is made
// on the node that has the original, or else on one that fetches it.
func (m *Manager) copySnapshot(ctx context.Context, draft *store.Template, snapshot *recordv1.Snapshot, request *nodev1.CopySnapshotRequest,
	relatives ...*nodev1.SnapshotRef,
) error {
	org, node := draft.GetOrganisation(), snapshot.GetNode()
	if !m.Fleet.HasSnapshot(snapshot) {
		other, err := m.Fleet.Place(fleet.Requirements{Size: draft.GetSize(), Snapshot: snapshot, DiskOnly: true})
		if err != nil {
			return err
		}
		node = other.GetId()
		if err := m.Snapshots.Share(ctx, org, snapshot, node); err != nil {
			return err
		}
	}
	return m.addSnapshot(ctx, draft, node, relatives, func(ref *nodev1.SnapshotRef) (info *nodev1.SnapshotInfo, err error) {
		request.From = &nodev1.SnapshotRef{Organisation: org, SessionId: snapshot.GetSnapshot().GetSessionId(), SnapshotId: snapshot.GetSnapshot().GetId()}
		request.To, request.TemplateDigest = ref, draft.GetConfig().GetDigest()
		err = m.Snapshots.WithKey(ctx, org, node, func() error {
			return m.Fleet.Call(ctx, node, func(client nodev1.SandboxServiceClient) error {
				copied, err := client.CopySnapshot(ctx, request)
				if info = copied.GetInfo(); err == nil && request.GetScrub() && !copied.GetScrubbed() {
					return cannotCopy("node " + node + " is of an earlier release")
				}
				return err
			})
		})
		return info, err
	})
}
