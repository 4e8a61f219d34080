// Package fleet is a scheduler's view of the nodes: which are alive, how to call
// them, and where a sandbox should go.
package fleet

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const (
	// lateAfter is when a node that reports every two seconds is in doubt.
	lateAfter = 10 * time.Second
	// outage is a gap between refreshes that means the control plane was away.
	outage = 5 * time.Second
)

// Fleet is the nodes.
type Fleet struct {
	store *store.Store
	// timeout is how long a node may be silent before it counts as lost.
	timeout time.Duration

	mu    sync.Mutex
	nodes map[string]*node
	// Silence counts from when the control plane was last back, since until then
	// a node had nobody to report to.
	listeningSince, refreshed time.Time
}

type node struct {
	status *nodev1.NodeStatus
	conn   *grpc.ClientConn
	// alive ends when the node is lost, and with it the calls to it.
	alive context.Context
	lose  context.CancelFunc
}

// New returns a fleet that knows no node until Refresh or Heard.
func New(db *store.Store, timeout time.Duration) *Fleet {
	return &Fleet{store: db, timeout: timeout, nodes: map[string]*node{}}
}

// Heard takes in a report that has come to this scheduler.
func (f *Fleet) Heard(ctx context.Context, report *nodev1.NodeStatus) error {
	report.Node.ReportTime = timestamppb.Now()
	if err := f.store.PutNode(ctx, report); err != nil {
		return err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.update(report)
}

// Refresh takes in the reports that went to any scheduler, and returns the ids of
// the nodes that are lost.
func (f *Fleet) Refresh(ctx context.Context) (lost []string, err error) {
	reports, err := f.store.Nodes(ctx)
	if err != nil {
		return nil, err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if time.Since(f.refreshed) > outage {
		f.listeningSince = time.Now()
	}
	f.refreshed = time.Now()
	for _, report := range reports {
		if err := f.update(report); err != nil {
			return nil, err
		}
	}
	for id, n := range f.nodes {
		if min(time.Since(n.reported()), time.Since(f.listeningSince)) > f.timeout {
			n.lose()
			lost = append(lost, id)
		}
	}
	return lost, nil
}

func (f *Fleet) update(report *nodev1.NodeStatus) error {
	id := report.GetNode().GetId()
	n := f.nodes[id]
	if n != nil && !report.GetNode().GetReportTime().AsTime().After(n.reported()) {
		return nil
	}
	if n == nil || n.status.GetAddress() != report.GetAddress() || n.alive.Err() != nil {
		conn, err := rpc.Dial(report.GetAddress())
		if err != nil {
			return err
		}
		if n != nil {
			n.lose()
		}
		n = &node{conn: conn}
		n.alive, n.lose = context.WithCancel(context.Background())
		context.AfterFunc(n.alive, func() { conn.Close() })
		f.nodes[id] = n
	}
	n.status = report
	return nil
}

func (n *node) reported() time.Time { return n.status.GetNode().GetReportTime().AsTime() }

func (f *Fleet) silent(n *node) bool {
	return n.alive.Err() != nil || time.Since(n.reported()) > lateAfter || n.reported().Before(f.listeningSince)
}

// Alive reports whether a node is known and not lost.
func (f *Fleet) Alive(id string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.nodes[id] != nil && f.nodes[id].alive.Err() == nil
}

// ShortOfSpace returns the reports of the living nodes that need history thinned, by id.
func (f *Fleet) ShortOfSpace() map[string]*nodev1.NodeStatus {
	f.mu.Lock()
	defer f.mu.Unlock()
	short := map[string]*nodev1.NodeStatus{}
	for id, n := range f.nodes {
		if !f.silent(n) && n.status.GetPressure() != nodev1.Pressure_PRESSURE_UNSPECIFIED {
			short[id] = n.status
		}
	}
	return short
}

// List describes the nodes, by id.
func (f *Fleet) List() []*coppicev1.Node {
	f.mu.Lock()
	defer f.mu.Unlock()
	var list []*coppicev1.Node
	for _, id := range slices.Sorted(maps.Keys(f.nodes)) {
		described := proto.CloneOf(f.nodes[id].status.GetNode())
		if f.silent(f.nodes[id]) {
			described.Problem = "it has not reported lately"
		}
		described.Ready = described.GetProblem() == ""
		list = append(list, described)
	}
	return list
}

// Once makes one attempt at a call to a node. The node's loss ends it.
func (f *Fleet) Once(id string, call func(*grpc.ClientConn) error) error {
	f.mu.Lock()
	n := f.nodes[id]
	f.mu.Unlock()
	if n != nil && n.alive.Err() == nil {
		if err := call(n.conn); err == nil || n.alive.Err() == nil {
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
