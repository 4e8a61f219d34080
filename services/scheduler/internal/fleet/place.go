package fleet

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/docker/go-units"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/compat"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Need is what a sandbox asks of a node.
type Need struct {
	Size *coppicev1.Size
	// Snapshot is what it starts from, if not a template.
	Snapshot *recordv1.Snapshot
	DiskOnly bool
}

// Place picks a node. Whether that has room just now is for the node to say.
func (f *Fleet) Place(need Need) (*coppicev1.Node, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	var candidates []*node
	for _, n := range f.nodes {
		if n.alive.Err() == nil {
			candidates = append(candidates, n)
		}
	}
	if len(candidates) == 0 {
		return nil, status.Error(codes.Unavailable, "no node is reporting: start one, or see its log")
	}
	slices.SortFunc(candidates, func(a, b *node) int {
		return cmp.Or(
			cmp.Compare(f.drawbacks(a, need), f.drawbacks(b, need)),
			cmp.Compare(a.status.GetNode().GetSandboxes(), b.status.GetNode().GetSandboxes()),
		)
	})
	for _, n := range candidates {
		if n.fits(need) == nil {
			return n.status.GetNode(), nil
		}
	}
	return nil, candidates[0].fits(need)
}

// drawbacks ranks a node: lower is better.
func (f *Fleet) drawbacks(n *node, need Need) int {
	described := n.status.GetNode()
	switch {
	case f.silent(n) || described.GetProblem() != "":
		return 2
	case need.Snapshot != nil && need.Snapshot.GetNode() != described.GetId(),
		need.Snapshot == nil && described.GetWarmSandboxes() == 0:
		return 1
	default:
		return 0
	}
}

func (n *node) fits(need Need) error {
	described := n.status.GetNode()
	size, most := need.Size, described.GetCapacity()
	if size.GetCpus() > most.GetCpus() || size.GetMemoryBytes() > most.GetMemoryBytes() || size.GetDiskBytes() > most.GetDiskBytes() {
		return status.Errorf(codes.ResourceExhausted,
			"no node can run %d CPUs, %s of memory and %s of disk: ask for at most %d CPUs, %s and %s",
			size.GetCpus(), bytes(size.GetMemoryBytes()), bytes(size.GetDiskBytes()),
			most.GetCpus(), bytes(most.GetMemoryBytes()), bytes(most.GetDiskBytes()))
	}
	if need.Snapshot == nil {
		return nil
	}
	snapshot := need.Snapshot.GetSnapshot()
	if snapshot.GetDurability() != coppicev1.Durability_DURABILITY_STORED && need.Snapshot.GetNode() != described.GetId() {
		return status.Errorf(codes.FailedPrecondition, "snapshot %s is only on node %s, which is not reporting: bring it back, or use a stored snapshot",
			snapshot.GetId(), need.Snapshot.GetNode())
	}
	return compat.Check(need.Snapshot.GetInfo(), compat.Host{Key: described.GetCompatibility(), MountsDisk: n.status.GetMountsDisk()}, need.DiskOnly)
}

// bytes rounds down, so that a limit can be asked for as it is written.
func bytes(count uint64) string { return fmt.Sprintf("%dMiB", count/units.MiB) }
