package fleet

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/docker/go-units"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/internal/arch"
	"github.com/coppice/coppice/internal/compat"
	"github.com/coppice/coppice/internal/reason"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/sizes"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
)

// retryAfter is long enough for nodes to have reported what has been freed.
const retryAfter = 5 * time.Second

// Requirements is what a sandbox needs from a node.
type Requirements struct {
	Size           *coppicev1.Size
	TemplateDigest string
	// Architecture is empty for work that runs none of the disk's programs.
	Architecture string
	// Snapshot is what the sandbox starts from. If it is nil, the sandbox starts from the template.
	Snapshot *recordv1.Snapshot
	DiskOnly bool
	// InstalledOnly refuses memory that was saved by a runtime build other than the node's installed
	// one.
	InstalledOnly bool
	// Home is the preferred node. It is chosen if possible, even if it takes no new sessions.
	Home string
	// Avoid lists nodes that must not be chosen. If it is set, the chosen node must have room
	// according to its report.
	Avoid []string
}

// CanReboot reports whether a boot would bring a template's processes back. Without a start command,
// they exist only in its memory.
func CanReboot(template *nodev1.Template) bool { return len(template.GetStartArgs()) > 0 }

// NoCapacity is the error of a fleet without room. It includes a hint when to retry.
func NoCapacity(why string) error {
	refusal := status.Newf(codes.ResourceExhausted, "%s (try again in %s)", why, retryAfter)
	hinted, _ := refusal.WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(retryAfter)}) // This fails only for the code OK.
	return hinted.Err()
}

// Place picks a node. Reports lag, so the node itself makes the final decision on whether it has
// room.
func (f *Fleet) Place(need Requirements) (*coppicev1.Node, error) {
	if f.LockedOut() {
		return nil, status.Error(codes.FailedPrecondition, rpc.ForeignStorage)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	candidates, err := f.candidates(need)
	if err != nil {
		return nil, err
	}
	// A fleet can have a thousand nodes, so this does not sort them. If none fits, the error is that
	// of the best-ranked one.
	var best, first rank
	for _, n := range candidates {
		this := n.rank(need)
		if this.before(first) {
			first = this
		}
		if this.before(best) && f.checkFit(n, need) == nil {
			best = this
		}
	}
	if best.node == nil {
		return nil, f.checkFit(first.node, need)
	}
	if len(need.Avoid) > 0 && !best.hasRoom(need.Size) {
		return nil, NoCapacity("no other node has room")
	}
	best.reserved = sizes.Sum(best.reserved, need.Size)
	if pool := best.warmPool(need); pool != nil {
		best.taken[pool]++
	}
	return best.status.GetNode(), nil
}

// CanRun reports whether a node could run a sandbox if it were empty.
func (f *Fleet) CanRun(id string, need Requirements) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.nodes[id] != nil && f.nodes[id].runs(need.Architecture) && f.checkFit(f.nodes[id], need) == nil
}

func (f *Fleet) candidates(need Requirements) ([]*node, error) {
	var candidates []*node
	var why string
	for id, n := range f.nodes {
		problem := n.status.GetNode().GetProblem()
		switch {
		case !n.isAlive():
		case !n.runs(need.Architecture):
			// Every other message is about a node of the right architecture, and sorts after this one.
			why = max(why, "all nodes that are reporting have another architecture than "+need.Architecture)
		case slices.Contains(need.Avoid, id):
			why = max(why, "no other node takes sandboxes")
		case id == need.Home:
			candidates = append(candidates, n)
		case f.isDraining(n):
			why = max(why, "no node takes sandboxes: node "+id+" is draining")
		case f.Remote() && f.unreachableReason(n) != "":
		case f.Remote() && problem != "":
			why = max(why, "no node takes sandboxes: node "+id+": "+problem)
		default:
			// On one machine, calls wait for the only node, which gives its own errors.
			candidates = append(candidates, n)
		}
	}
	switch {
	case len(candidates) > 0:
		return candidates, nil
	case why != "":
		return nil, NoCapacity(why)
	case f.Remote() && len(f.nodes) == 0:
		return nil, NoCapacity("no node has joined the fleet")
	default:
		return nil, status.Error(codes.Unavailable, "no node is reporting: start one, or see its log")
	}
}

// rank says how well a node suits a sandbox. The zero value comes last.
type rank struct {
	*node
	// penalties are in order of importance.
	penalties [5]int
	load      float64
}

func (n *node) rank(need Requirements) rank {
	details := n.status.GetNode()
	return rank{n, [...]int{
		penaltyUnless(details.GetId() == need.Home),
		penaltyUnless(n.hasRoom(need.Size)),
		penaltyUnless(n.warmPool(need) != nil),
		penaltyUnless(details.GetId() == need.Snapshot.GetNode()),
		penaltyUnless(slices.Contains(details.GetTemplateDigests(), need.TemplateDigest)),
	}, n.load()}
}

// warmPool returns the reported pool that still has a sandbox for a start, if any.
func (n *node) warmPool(need Requirements) *nodev1.WarmPool {
	for _, pool := range n.status.GetPools() {
		if pool.GetSnapshot().GetSnapshotId() == need.Snapshot.GetSnapshot().GetId() && pool.GetDiskOnly() == need.DiskOnly &&
			pool.GetTemplateDigest() == need.TemplateDigest && sizes.Equal(pool.GetSize(), need.Size) && pool.GetCount() > n.taken[pool] {
			return pool
		}
	}
	return nil
}

func (r rank) before(other rank) bool {
	return other.node == nil || cmp.Or(slices.Compare(r.penalties[:], other.penalties[:]), cmp.Compare(r.load, other.load),
		cmp.Compare(r.status.GetNode().GetId(), other.status.GetNode().GetId())) < 0
}

func penaltyUnless(has bool) int {
	if has {
		return 0
	}
	return 1
}

func (n *node) hasRoom(size *coppicev1.Size) bool {
	return sizes.Fit(n.status.GetNode().GetLimit(), n.status.GetNode().GetPromised(), n.reserved, size)
}

func (n *node) runs(architecture string) bool {
	return architecture == "" || architecture == arch.Of(n.status.GetNode().GetArchitecture())
}

func (n *node) load() float64 {
	return float64(n.status.GetNode().GetPromised().GetMemoryBytes()+n.reserved.GetMemoryBytes()) / float64(n.status.GetNode().GetLimit().GetMemoryBytes())
}

// checkFit fails if a node could not run the sandbox even if it were empty.
func (f *Fleet) checkFit(n *node, need Requirements) error {
	details := n.status.GetNode()
	if size, capacity := need.Size, details.GetCapacity(); sizes.Excess(size, capacity) != "" {
		return reason.TooLarge.Errorf(codes.ResourceExhausted,
			"no node can run %d CPUs, %s of memory and %s of disk: ask for at most %d CPUs, %s and %s",
			size.GetCpus(), bytes(size.GetMemoryBytes()), bytes(size.GetDiskBytes()),
			capacity.GetCpus(), bytes(capacity.GetMemoryBytes()), bytes(capacity.GetDiskBytes()))
	}
	if need.Snapshot == nil {
		return nil
	}
	if !retention.Stored(need.Snapshot) && !f.hasSnapshot(need.Snapshot) {
		return status.Errorf(codes.FailedPrecondition, "snapshot %s is only on node %s, which is not reporting or has lost its disk: bring it back, or use a stored snapshot",
			need.Snapshot.GetSnapshot().GetId(), need.Snapshot.GetNode())
	}
	info := need.Snapshot.GetInfo()
	if digest := info.GetRuntimeDigest(); need.InstalledOnly && !need.DiskOnly && digest != "" && digest != details.GetRuntimeDigest() {
		return status.Errorf(codes.FailedPrecondition, "the runtime build %s is not the one that node %s has installed", digest, details.GetId())
	}
	return compat.Check(info, compat.Host{Key: details.GetCompatibility(), MountsDisk: n.status.GetMountsDisk(), Runtimes: n.status.GetRuntimes()}, need.DiskOnly)
}

// bytes rounds down, so that a caller can ask for exactly the limit that an error shows.
func bytes(count uint64) string { return fmt.Sprintf("%dMiB", count/units.MiB) }
