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

	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Dialer connects to a node on another host.
type Dialer func(node, address string) (*grpc.ClientConn, error)

// Fleet is the nodes.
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
	// refreshed is when the reading of that began.
	refreshed time.Time
	// Silence counts from when the control plane was last back, since until then
	// a node had nobody to report to.
	listeningSince time.Time
	// These are when the database last took a write, and any node was last heard of.
	wrote, heard time.Time
}

type node struct {
	status *nodev1.NodeStatus
	// heard is when this scheduler first saw that report, by its own clock.
	heard time.Time
	// reserved and starts are what has been placed on the node since.
	reserved *coppicev1.Size
	starts   uint32

	conn    *grpc.ClientConn
	address string
	// alive ends when the node is lost, and with it the calls to it.
	alive context.Context
	lose  context.CancelFunc
}

// New returns a fleet that knows no node until Refresh or Heard. Without dial it is
// the one node on this host.
func New(db *store.Store, timeout time.Duration, dial Dialer) *Fleet {
	now := time.Now()
	return &Fleet{store: db, timeout: timeout, dial: dial, nodes: map[string]*node{}, listeningSince: now, wrote: now}
}

// Remote reports whether the nodes are on other hosts, and so hold leases.
func (f *Fleet) Remote() bool { return f.dial != nil }

// SetLockedOut notes whether another control plane owns the storage. While one does,
// no sandbox is placed.
func (f *Fleet) SetLockedOut(lockedOut bool) { f.lockedOut.Store(lockedOut) }

// LockedOut reports what SetLockedOut was last told.
func (f *Fleet) LockedOut() bool { return f.lockedOut.Load() }

// Alive reports whether a node is known and not lost.
func (f *Fleet) Alive(id string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.nodes[id].isAlive()
}

func (n *node) isAlive() bool { return n != nil && n.alive.Err() == nil }

// Uptime is that of a node's last report, by which the node tells a call that came late.
func (f *Fleet) Uptime(id string) *durationpb.Duration {
	f.mu.Lock()
	defer f.mu.Unlock()
	if n := f.nodes[id]; n != nil {
		return n.status.GetUptime()
	}
	return nil
}

// Holds reports whether the node that took a snapshot can still give it.
func (f *Fleet) Holds(snapshot *recordv1.Snapshot) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.holds(snapshot)
}

func (f *Fleet) holds(snapshot *recordv1.Snapshot) bool {
	n, volume := f.nodes[snapshot.GetNode()], snapshot.GetInfo().GetVolumeId()
	return n.isAlive() && (volume == "" || volume == n.status.GetVolumeId())
}

// WouldSave describes a full snapshot that a session's node has yet to take of it.
func (f *Fleet) WouldSave(session *coppicev1.Session) *nodev1.SnapshotInfo {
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

// ShortOfSpace returns the reports of the living nodes that need history thinned, by id.
func (f *Fleet) ShortOfSpace() map[string]*nodev1.NodeStatus {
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

// Living lists the ids of the nodes that are not lost.
func (f *Fleet) Living() (ids []string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for id, n := range f.nodes {
		if n.isAlive() {
			ids = append(ids, id)
		}
	}
	return ids
}

// List describes the nodes, by id.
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
	described := proto.CloneOf(n.status.GetNode())
	if absence := f.absence(n); absence != "" {
		described.Problem = absence
	}
	described.Ready, described.Draining = described.GetProblem() == "", f.isDraining(n)
	return described
}

// absence says why a call to the node would probably not be answered.
func (f *Fleet) absence(n *node) string {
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

// SetDraining keeps new sandboxes off a node, or ends that. Other schedulers follow
// at their next Refresh.
func (f *Fleet) SetDraining(ctx context.Context, id string, draining bool) error {
	if _, err := f.Refresh(ctx); err != nil {
		return err
	}
	if _, err := f.Get(id); err != nil {
		return err
	}
	if err := f.store.SetDraining(ctx, id, draining); err != nil {
		return err
	}
	_, err := f.Refresh(ctx)
	return err
}

// Once makes one attempt at a call to a node. The node's loss ends it.
func (f *Fleet) Once(id string, call func(*grpc.ClientConn) error) error {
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

// Call makes a call to a node, and repeats it for as long as the node may only be
// restarting.
func (f *Fleet) Call(ctx context.Context, id string, call func(nodev1.SandboxServiceClient) error) error {
	var last error
	_ = rpc.Retry(ctx, f.timeout, func() error {
		last = f.Once(id, func(conn *grpc.ClientConn) error { return call(nodev1.NewSandboxServiceClient(conn)) })
		if !f.Alive(id) {
			return nil
		}
		return last
	})
	return last
}
