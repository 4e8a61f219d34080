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

	"github.com/coppice/coppice/internal/compat"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/sizes"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
)

// retryAfter is long enough for nodes to have reported what has been freed.
const retryAfter = 5 * time.Second

// Need is what a sandbox asks of a node.
type Need struct {
	Size           *coppicev1.Size
	TemplateDigest string
	// Snapshot is what it starts from, if not the template.
	Snapshot *recordv1.Snapshot
	DiskOnly bool
	// InstalledOnly refuses memory that another runtime build than the node's own has saved.
	InstalledOnly bool
	// Home is chosen whenever it can be, even if it takes no new sessions.
	Home string
	// Avoid names nodes that will not do. The next must be known to have room.
	Avoid []string
}

// Full is the refusal of a fleet without room, with a hint when to ask again.
func Full(why string) error {
	refusal := status.Newf(codes.ResourceExhausted, "%s (try again in %s)", why, retryAfter)
	hinted, _ := refusal.WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(retryAfter)}) // It is no success, and encodes.
	return hinted.Err()
}

// Place picks a node. Reports lag, so whether it has room is for the node to say.
func (f *Fleet) Place(need Need) (*coppicev1.Node, error) {
	if f.LockedOut() {
		return nil, status.Error(codes.FailedPrecondition, rpc.ForeignStorage)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	candidates, err := f.candidates(need)
	if err != nil {
		return nil, err
	}
	// One pass, since a fleet has a thousand nodes. The first one's refusal is the answer if none fits.
	var best, first rank
	for _, n := range candidates {
		this := n.rank(need)
		if this.before(first) {
			first = this
		}
		if this.before(best) && f.fits(n, need) == nil {
			best = this
		}
	}
	if best.node == nil {
		return nil, f.fits(first.node, need)
	}
	if len(need.Avoid) > 0 && !best.hasRoom(need.Size) {
		return nil, Full("no other node has room")
	}
	if best.reserved = sizes.Sum(best.reserved, need.Size); need.Snapshot == nil {
		best.starts++
	}
	return best.status.GetNode(), nil
}

func (f *Fleet) candidates(need Need) ([]*node, error) {
	var candidates []*node
	var why string
	for id, n := range f.nodes {
		problem := n.status.GetNode().GetProblem()
		switch {
		case !n.isAlive():
		case slices.Contains(need.Avoid, id):
			why = max(why, "no other node takes sandboxes")
		case id == need.Home:
			candidates = append(candidates, n)
		case f.isDraining(n):
			why = max(why, "no node takes sandboxes: node "+id+" is draining")
		case f.Remote() && f.absence(n) != "":
		case f.Remote() && problem != "":
			why = max(why, "no node takes sandboxes: node "+id+": "+problem)
		default:
			// The one node of one machine is waited for, and speaks for itself.
			candidates = append(candidates, n)
		}
	}
	switch {
	case len(candidates) > 0:
		return candidates, nil
	case why != "":
		return nil, Full(why)
	case f.Remote() && len(f.nodes) == 0:
		return nil, Full("no node has joined the fleet")
	default:
		return nil, status.Error(codes.Unavailable, "no node is reporting: start one, or see its log")
	}
}

// rank is how well a node suits a need. The zero value comes last.
type rank struct {
	*node
	// drawbacks has the weightiest first.
	drawbacks [5]int
	load      float64
}

func (n *node) rank(need Need) rank {
	described := n.status.GetNode()
	return rank{n, [...]int{
		lacks(described.GetId() == need.Home),
		lacks(n.hasRoom(need.Size)),
		lacks(need.Snapshot == nil && slices.ContainsFunc(n.status.GetPools(), func(pool *nodev1.WarmPool) bool {
			return pool.GetCount() > n.starts && pool.GetTemplateDigest() == need.TemplateDigest && sizes.Equal(pool.GetSize(), need.Size)
		})),
		lacks(described.GetId() == need.Snapshot.GetNode()),
		lacks(slices.Contains(described.GetTemplateDigests(), need.TemplateDigest)),
	}, n.load()}
}

func (r rank) before(other rank) bool {
	return other.node == nil || cmp.Or(slices.Compare(r.drawbacks[:], other.drawbacks[:]), cmp.Compare(r.load, other.load),
		cmp.Compare(r.status.GetNode().GetId(), other.status.GetNode().GetId())) < 0
}

func lacks(has bool) int {
	if has {
		return 0
	}
	return 1
}

func (n *node) hasRoom(size *coppicev1.Size) bool {
	return sizes.Fit(n.status.GetNode().GetLimit(), n.status.GetNode().GetPromised(), n.reserved, size)
}

func (n *node) load() float64 {
	return float64(n.status.GetNode().GetPromised().GetMemoryBytes()+n.reserved.GetMemoryBytes()) / float64(n.status.GetNode().GetLimit().GetMemoryBytes())
}

// fits says why a node could not run the sandbox even if it were empty.
func (f *Fleet) fits(n *node, need Need) error {
	described := n.status.GetNode()
	if size, most := need.Size, described.GetCapacity(); sizes.Excess(size, most) != "" {
		return status.Errorf(codes.ResourceExhausted,
			"no node can run %d CPUs, %s of memory and %s of disk: ask for at most %d CPUs, %s and %s",
			size.GetCpus(), bytes(size.GetMemoryBytes()), bytes(size.GetDiskBytes()),
			most.GetCpus(), bytes(most.GetMemoryBytes()), bytes(most.GetDiskBytes()))
	}
	if need.Snapshot == nil {
		return nil
	}
	if !retention.Stored(need.Snapshot) && !f.holds(need.Snapshot) {
		return status.Errorf(codes.FailedPrecondition, "snapshot %s is only on node %s, which is not reporting or has lost its disk: bring it back, or use a stored snapshot",
			need.Snapshot.GetSnapshot().GetId(), need.Snapshot.GetNode())
	}
	info := need.Snapshot.GetInfo()
	if digest := info.GetRuntimeDigest(); need.InstalledOnly && !need.DiskOnly && digest != "" && digest != described.GetRuntimeDigest() {
		return status.Errorf(codes.FailedPrecondition, "the runtime build %s is not the one that node %s has installed", digest, described.GetId())
	}
	return compat.Check(info, compat.Host{Key: described.GetCompatibility(), MountsDisk: n.status.GetMountsDisk(), Runtimes: n.status.GetRuntimes()}, need.DiskOnly)
}

// bytes rounds down, so that a limit can be asked for as it is written.
func bytes(count uint64) string { return fmt.Sprintf("%dMiB", count/units.MiB) }
