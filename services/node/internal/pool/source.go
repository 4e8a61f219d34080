package pool

import (
	"context"

	"github.com/coppice/coppice/internal/compat"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/node/internal/sandbox"
	"github.com/coppice/coppice/services/node/internal/volume"
)

// shape is the operator's template and a size.
type shape struct {
	templateDigest         string
	cpus                   uint32
	memoryBytes, diskBytes uint64
}

func (s shape) size() *coppicev1.Size {
	return &coppicev1.Size{Cpus: s.cpus, MemoryBytes: s.memoryBytes, DiskBytes: s.diskBytes}
}

func (s shape) spec(from volume.Image) sandbox.Spec {
	return sandbox.Spec{Size: s.size(), TemplateDigest: s.templateDigest, From: from}
}

// source is all that a launch depends on, so unbound sandboxes of one source are interchangeable.
// Without a snapshot, it is the operator's template.
type source struct {
	shape
	organisation, sessionID, snapshotID string
	diskOnly                            bool
	// empty sandboxes depend only on the processors and the memory.
	empty bool
}

func newSource(templateDigest string, size *coppicev1.Size, from *nodev1.SnapshotRef, diskOnly bool) source {
	return source{
		shape{templateDigest, size.GetCpus(), size.GetMemoryBytes(), size.GetDiskBytes()},
		from.GetOrganisation(), from.GetSessionId(), from.GetSnapshotId(), diskOnly && from != nil, false,
	}
}

func sourceOf(pool *nodev1.WarmPool) source {
	return newSource(pool.GetTemplateDigest(), pool.GetSize(), pool.GetSnapshot(), pool.GetDiskOnly())
}

func (s source) describe(count int) *nodev1.WarmPool {
	return &nodev1.WarmPool{TemplateDigest: s.templateDigest, Size: s.size(), Snapshot: s.snapshot(), DiskOnly: s.diskOnly, Count: uint32(count)}
}

func (s source) snapshot() *nodev1.SnapshotRef {
	if s.sessionID == "" && s.snapshotID == "" {
		return nil
	}
	return &nodev1.SnapshotRef{Organisation: s.organisation, SessionId: s.sessionID, SnapshotId: s.snapshotID}
}

// launcher starts a sandbox from a spec.
type launcher func(context.Context, sandbox.Spec) (*sandbox.Sandbox, error)

// launch starts a sandbox that somebody waits for, and returns the spec that the source came to.
func (p *Pool) launch(ctx context.Context, from source) (*sandbox.Sandbox, sandbox.Spec, error) {
	return p.launchWith(ctx, from, p.launchInEmpty)
}

func (p *Pool) launchWith(ctx context.Context, from source, launch launcher) (sb *sandbox.Sandbox, spec sandbox.Spec, err error) {
	if from.snapshot() == nil {
		base, err := p.base(ctx, from.shape)
		if err != nil {
			return nil, spec, err
		}
		spec = from.spec(base)
		spec.WithMemory = true
		sb, err = launch(ctx, spec)
		return sb, spec, err
	}
	err = p.images.UseSnapshot(ctx, from.snapshot(), from.templateDigest, func(image volume.Image, info *nodev1.SnapshotInfo) error {
		if err := compat.Check(info, p.host.Driver.Host, from.diskOnly); err != nil {
			return err
		}
		spec = from.spec(image)
		spec.Size.DiskBytes = max(from.diskBytes, info.GetSize().GetDiskBytes())
		spec.GuestKernel, spec.DiskID = info.GetGuestKernel(), info.GetDiskId()
		if spec.WithMemory = len(info.GetCompatibility()) > 0 && !from.diskOnly; spec.WithMemory {
			spec.Runtime, spec.Compatibility = info.GetRuntimeDigest(), info.GetCompatibility()
		}
		sb, err = launch(ctx, spec)
		return err
	})
	return sb, spec, err
}
