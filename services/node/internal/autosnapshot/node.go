package autosnapshot

import (
	"context"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/registry"
	"github.com/coppice/coppice/services/node/internal/sandbox"
	"github.com/coppice/coppice/services/node/internal/volume"
)

// node is what ticks need from the rest of the node.
type node interface {
	// list returns the sandboxes, and how many more are starting.
	list() (all []listed, starting uint32)
	// changed reports whether a snapshot of that kind would hold anything new. In doubt, it would.
	changed(ref *nodev1.SandboxRef, full bool) bool
	// capture takes a snapshot, or returns sandbox.ErrTickPostponed.
	capture(ctx context.Context, ref *nodev1.SandboxRef, snapshotID string, full bool) error
	// info describes a snapshot. It returns fs.ErrNotExist if the node does not have it.
	info(ref *nodev1.SandboxRef, snapshotID string) (*nodev1.SnapshotInfo, error)
	// discard removes a snapshot, so that the next tick saves its content again.
	discard(ref *nodev1.SandboxRef, snapshotID string) error
}

// listed is what decides when a sandbox is ticked.
type listed struct {
	key       sandboxKey
	state     nodev1.SandboxState
	intervals sandbox.TickIntervals
}

// localNode implements node with the real sandboxes and volume.
type localNode struct {
	registry *registry.Registry
	volume   *volume.Volume
}

func (n localNode) list() (all []listed, starting uint32) {
	for _, sb := range n.registry.All() {
		all = append(all, listed{keyOf(sb.Ref()), sb.State(), sb.TickIntervals()})
	}
	return all, n.registry.Starting()
}

func (n localNode) changed(ref *nodev1.SandboxRef, full bool) bool {
	sb, err := n.registry.Find(ref)
	if err != nil {
		return false
	}
	changes, err := sb.Changes()
	// If the check fails, the snapshot will show what is wrong.
	return err != nil || changes.GetDiskChanged() && !full || changes.GetStateChanged() && full
}

func (n localNode) capture(ctx context.Context, ref *nodev1.SandboxRef, snapshotID string, full bool) error {
	sb, err := n.registry.Find(ref)
	if err != nil {
		return sandbox.ErrTickPostponed
	}
	return sb.Tick(ctx, snapshotID, full)
}

func (n localNode) info(ref *nodev1.SandboxRef, snapshotID string) (*nodev1.SnapshotInfo, error) {
	return n.volume.Snapshot(ref.GetSessionId(), snapshotID).Info()
}

func (n localNode) discard(ref *nodev1.SandboxRef, snapshotID string) error {
	image := n.volume.Snapshot(ref.GetSessionId(), snapshotID)
	if sb, err := n.registry.Find(ref); err == nil {
		sb.ForgetSnapshots(image)
	}
	return n.volume.Remove(image)
}
