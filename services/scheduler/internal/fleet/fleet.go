// Package fleet is a scheduler's view of the nodes: which are alive, how to call
// them, and where a sandbox should go.
package fleet

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/internal/arch"
	"github.com/coppice/coppice/internal/retry"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Dialer connects to a node on another host.
type Dialer func(node, address string) (*grpc.ClientConn, error)

// Fleet tracks the nodes and holds the connections to them. It is safe for concurrent use.
type Fleet struct {
	store *store.Store
	// timeout is how long a node may be silent before it counts as lost.
	timeout time.Duration
	// dial is nil on one machine.
	dial      Dialer
	lockedOut atomic.Bool

	mu       sync.Mutex
	nodes    map[string]*node
	draining []string
	// refreshStart is when the Refresh that read draining began.
	refreshStart time.Time
	// availableSince is when the control plane's last outage ended. A node's silence counts only
	// from then, because it had nobody to report to before.
	availableSince time.Time
	// lastWrite is when the database last accepted a write, and lastReport when any node last
	// reported.
	lastWrite, lastReport time.Time
}

type node struct {
	status *nodev1.NodeStatus
	// lastReport is when this scheduler first saw status, by its own clock.
	lastReport time.Time
	// reserved is what has been placed on the node since that report, and taken how much of it from each pool.
	reserved *coppicev1.Size
	taken    map[*nodev1.WarmPool]uint32

	conn    *grpc.ClientConn
	address string
	// alive is cancelled when the node is lost, which closes conn and ends the calls on it.
	alive    context.Context
	markLost context.CancelFunc
}

// New returns a fleet that knows no node until Refresh or RecordReport. If dial is nil, the only
// node is the one on this host.
func New(db *store.Store, timeout time.Duration, dial Dialer) *Fleet {
	now := time.Now()
	return &Fleet{store: db, timeout: timeout, dial: dial, nodes: map[string]*node{}, availableSince: now, lastWrite: now}
}

// Remote reports whether the nodes are on other hosts, and so hold leases.
func (f *Fleet) Remote() bool { return f.dial != nil }

// SetLockedOut records whether another control plane owns the storage. While one does, no sandbox
// is placed.
func (f *Fleet) SetLockedOut(lockedOut bool) { f.lockedOut.Store(lockedOut) }

// LockedOut reports whether another control plane owns the storage.
func (f *Fleet) LockedOut() bool { return f.lockedOut.Load() }

// Alive reports whether a node is known and not lost.
func (f *Fleet) Alive(id string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.nodes[id].isAlive()
}

func (n *node) isAlive() bool { return n != nil && n.alive.Err() == nil }

// Uptime returns the uptime in a node's last report. Calls carry it, so that the node can detect
// one that was delayed.
func (f *Fleet) Uptime(id string) *durationpb.Duration {
	f.mu.Lock()
	defer f.mu.Unlock()
	if n := f.nodes[id]; n != nil {
		return n.status.GetUptime()
	}
	return nil
}

// HasSnapshot reports whether the node that took a snapshot is alive and still has the same
// volume.
func (f *Fleet) HasSnapshot(snapshot *recordv1.Snapshot) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.hasSnapshot(snapshot)
}

func (f *Fleet) hasSnapshot(snapshot *recordv1.Snapshot) bool {
	n, volume := f.nodes[snapshot.GetNode()], snapshot.GetInfo().GetVolumeId()
	return n.isAlive() && (volume == "" || volume == n.status.GetVolumeId())
}

// ExpectedSnapshotInfo describes the full snapshot that a session's node would take of it now.
func (f *Fleet) ExpectedSnapshotInfo(session *coppicev1.Session) *nodev1.SnapshotInfo {
	f.mu.Lock()
	defer f.mu.Unlock()
	if n := f.nodes[session.GetNode()]; n != nil {
		return &nodev1.SnapshotInfo{
			Compatibility: n.status.GetNode().GetCompatibility(), GuestKernel: !n.status.GetMountsDisk(),
			RuntimeDigest: session.GetRuntimeDigest(), Processor: n.status.GetRuntimes().GetProcessor(),
		}
	}
	return nil
}

// UnderDiskPressure returns, by id, the reports of the live nodes that are short of disk space.
func (f *Fleet) UnderDiskPressure() map[string]*nodev1.NodeStatus {
	f.mu.Lock()
	defer f.mu.Unlock()
	short := map[string]*nodev1.NodeStatus{}
	for id, n := range f.nodes {
		if !n.silent() && n.status.GetPressure() != nodev1.Pressure_PRESSURE_UNSPECIFIED {
			short[id] = n.status
		}
	}
	return short
}

// LiveNodes lists the ids of the nodes that are not lost.
func (f *Fleet) LiveNodes() (ids []string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for id, n := range f.nodes {
		if n.isAlive() {
			ids = append(ids, id)
		}
	}
	return ids
}

// List describes the nodes, sorted by id.
func (f *Fleet) List() []*coppicev1.Node {
	f.mu.Lock()
	defer f.mu.Unlock()
	var list []*coppicev1.Node
	for _, id := range slices.Sorted(maps.Keys(f.nodes)) {
		list = append(list, f.describe(f.nodes[id]))
	}
	return list
}

// Get describes a node.
func (f *Fleet) Get(id string) (*coppicev1.Node, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.nodes[id] == nil {
		return nil, status.Errorf(codes.NotFound, "there is no node %.80q: list the nodes to see their ids", id)
	}
	return f.describe(f.nodes[id]), nil
}

func (f *Fleet) describe(n *node) *coppicev1.Node {
	info := proto.CloneOf(n.status.GetNode())
	if reason := f.unreachableReason(n); reason != "" {
		info.Problem = reason
	}
	info.Architecture = arch.Of(info.GetArchitecture())
	info.Ready, info.Draining = info.GetProblem() == "", f.isDraining(n)
	return info
}

// unreachableReason says why a call to the node would probably go unanswered, if it would.
func (f *Fleet) unreachableReason(n *node) string {
	switch {
	case n.silent():
		return "it has not reported lately"
	case f.Remote() && n.conn.GetState() == connectivity.TransientFailure:
		return "the scheduler cannot reach it at " + n.address
	default:
		return ""
	}
}

func (f *Fleet) isDraining(n *node) bool {
	return n.status.GetLeaving() || slices.Contains(f.draining, n.status.GetNode().GetId())
}

// SetDraining sets or clears the mark that keeps new sandboxes off a node. Other schedulers see it
// at their next Refresh.
func (f *Fleet) SetDraining(ctx context.Context, id string, draining bool) error {
	if _, err := f.Refresh(ctx); err != nil {
		return err
	}
	if _, err := f.Get(id); err != nil {
		return err
	}
	if err := f.store.Nodes.SetDraining(ctx, id, draining); err != nil {
		return err
	}
	_, err := f.Refresh(ctx)
	return err
}

// CallOnce makes one attempt at a call to a node. The call fails if the node is lost meanwhile.
func (f *Fleet) CallOnce(id string, call func(*grpc.ClientConn) error) error {
	f.mu.Lock()
	n := f.nodes[id]
	f.mu.Unlock()
	if n.isAlive() {
		if err := call(n.conn); err == nil || n.isAlive() {
			return err
		}
	}
	return status.Errorf(codes.Unavailable, "node %s has stopped reporting", id)
}

// Call makes a call to a node, and retries it for as long as the node may just be restarting.
func (f *Fleet) Call(ctx context.Context, id string, call func(nodev1.SandboxServiceClient) error) error {
	var last error
	_ = retry.WhileUnavailable(ctx, f.timeout, func() error {
		last = f.CallOnce(id, func(conn *grpc.ClientConn) error { return call(nodev1.NewSandboxServiceClient(conn)) })
		if !f.Alive(id) {
			return nil
		}
		return last
	})
	return last
}
