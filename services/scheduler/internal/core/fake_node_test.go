package core

import (
	"cmp"
	"context"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/testbed"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

var compatibility = map[string]string{"driver": "fake"}

type sandboxKey struct {
	session    string
	generation uint64
}

func keyOf(ref *nodev1.SandboxRef) sandboxKey {
	return sandboxKey{ref.GetSessionId(), ref.GetGeneration()}
}

// fakeNode serves the node's API, and only keeps track of what it was asked to do.
type fakeNode struct {
	nodev1.UnimplementedSandboxServiceServer
	id, address string
	bucket      *fakeBucket
	// The rig uses these two to lose the node.
	silent bool
	status *nodev1.NodeStatus

	mu        sync.Mutex
	sandboxes map[sandboxKey]nodev1.SandboxState
	// disk is the id of every sandbox's disk.
	disk string
	// disks holds what that was at each snapshot.
	disks map[string]string
	// replacedDisks holds the last disk of each sandbox whose successor has started. A rollback
	// snapshots the old sandbox while the new one starts, in either order.
	replacedDisks map[sandboxKey]string
	// withMemory holds the ids of the full snapshots.
	withMemory []string
	// idleFor is how long every sandbox has really been idle. Reports and checks say reportedIdleFor,
	// since a call can arrive between a check and a pause.
	idleFor, reportedIdleFor time.Duration
	// clock, if set, is the time of snapshots.
	clock time.Time
	// ticks is the outbox, and savedByTick what a sandbox says of its last tick while paused.
	ticks       map[sandboxKey][]*nodev1.Tick
	savedByTick map[sandboxKey]string
	// architecture is empty for a node of a release that reported none.
	architecture string
	// full makes it refuse to start sandboxes.
	full bool
	// guestKernel is what it says of the snapshots that it copies. cannotScrub is as in release 64ae76a.
	guestKernel, cannotScrub bool
	// after runs when a call has had its effect, and its error becomes the call's.
	after func(method string) error
}

func newFakeNode(t *testing.T, id string, bucket *fakeBucket) *fakeNode {
	n := &fakeNode{id: id, address: "unix:" + filepath.Join(testbed.Dir(t), id), bucket: bucket, sandboxes: map[sandboxKey]nodev1.SandboxState{}, disks: map[string]string{}, replacedDisks: map[sandboxKey]string{}}
	n.ticks, n.savedByTick = map[sandboxKey][]*nodev1.Tick{}, map[sandboxKey]string{}
	server := rpc.NewServer(grpc.UnaryInterceptor(n.intercept))
	nodev1.RegisterSandboxServiceServer(server, n)
	listener, err := rpc.Listen(n.address)
	require.NoError(t, err)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return n
}

func (n *fakeNode) intercept(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	reply, err := handler(ctx, req)
	if err == nil && n.after != nil {
		err = n.after(path.Base(info.FullMethod))
	}
	return reply, err
}

// onCall runs do once, after the count-th call of a method from now.
func (n *fakeNode) onCall(method string, count int, do func() error) {
	n.with(func() {
		n.after = func(called string) error {
			if called == method {
				if count--; count == 0 {
					return do()
				}
			}
			return nil
		}
	})
}

// with runs a function that reads or changes the node's fields.
func (n *fakeNode) with(do func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	do()
}

func (n *fakeNode) states() (states map[sandboxKey]nodev1.SandboxState) {
	n.with(func() { states = maps.Clone(n.sandboxes) })
	return states
}

func (n *fakeNode) report() *nodev1.ReportRequest {
	capacity := &coppicev1.Size{Cpus: 8, MemoryBytes: 1 << 40, DiskBytes: 1 << 40}
	request := &nodev1.ReportRequest{
		Status: &nodev1.NodeStatus{
			Address: n.address,
			Node:    &coppicev1.Node{Id: n.id, Architecture: n.architecture, Compatibility: compatibility, Capacity: capacity, Limit: capacity},
		},
		Templates: map[string]*nodev1.Template{"base": {Digest: "d" + n.architecture, Architecture: n.architecture}},
	}
	n.with(func() {
		for key := range n.sandboxes {
			request.Sandboxes = append(request.Sandboxes, n.describe(key))
		}
	})
	return request
}

func (n *fakeNode) describe(key sandboxKey) *nodev1.Sandbox {
	idleFor := durationpb.New(n.reportedIdleFor)
	return &nodev1.Sandbox{
		Ref: &nodev1.SandboxRef{Organisation: org, SessionId: key.session, Generation: key.generation}, State: n.sandboxes[key],
		UnreportedTicks: n.ticks[key], Saved: n.savedByTick[key] != "", SavedByTickId: n.savedByTick[key],
		Activity: &coppicev1.Activity{IdleFor: idleFor}, PendingWork: &nodev1.PendingWork{IdleFor: idleFor},
	}
}

func (n *fakeNode) find(ref *nodev1.SandboxRef) error {
	if _, ok := n.sandboxes[keyOf(ref)]; !ok {
		return status.Error(codes.NotFound, "no such sandbox")
	}
	return nil
}

func (n *fakeNode) set(ref *nodev1.SandboxRef, next nodev1.SandboxState) error {
	err := n.find(ref)
	if err == nil {
		n.sandboxes[keyOf(ref)] = next
	}
	return err
}

func (n *fakeNode) StartSandbox(_ context.Context, req *nodev1.StartSandboxRequest) (*nodev1.StartSandboxResponse, error) {
	if n.find(req.GetRef()) == nil {
		return &nodev1.StartSandboxResponse{}, nil
	}
	if n.full {
		return nil, status.Error(codes.ResourceExhausted, "no room")
	}
	for key, current := range n.sandboxes {
		if key.session == req.GetRef().GetSessionId() && current == nodev1.SandboxState_SANDBOX_STATE_RUNNING {
			return nil, status.Error(codes.Internal, "a second live sandbox was asked for")
		}
	}
	id := req.GetSnapshot().GetSnapshotId()
	disk, found := n.disks[id]
	if !found {
		if disk, found = n.bucket.get(id); !found && id != "" {
			return nil, status.Error(codes.NotFound, "the snapshot is neither here nor in the bucket")
		}
	}
	for key := range n.sandboxes {
		if _, replaced := n.replacedDisks[key]; !replaced && key.session == req.GetRef().GetSessionId() {
			n.replacedDisks[key] = n.disk
		}
	}
	n.sandboxes[keyOf(req.GetRef())], n.disk = nodev1.SandboxState_SANDBOX_STATE_RUNNING, disk
	return &nodev1.StartSandboxResponse{}, nil
}

func (n *fakeNode) PauseSandbox(_ context.Context, req *nodev1.PauseSandboxRequest) (*nodev1.PauseSandboxResponse, error) {
	if n.sandboxes[keyOf(req.GetRef())] == nodev1.SandboxState_SANDBOX_STATE_RUNNING && n.idleFor < req.GetIfIdleFor().AsDuration() {
		return nil, status.Error(codes.Canceled, "not idle")
	}
	return &nodev1.PauseSandboxResponse{}, n.set(req.GetRef(), nodev1.SandboxState_SANDBOX_STATE_PAUSED)
}

func (n *fakeNode) ResumeSandbox(_ context.Context, req *nodev1.ResumeSandboxRequest) (*nodev1.ResumeSandboxResponse, error) {
	delete(n.savedByTick, keyOf(req.GetRef()))
	return &nodev1.ResumeSandboxResponse{EarlierTicks: n.ticks[keyOf(req.GetRef())]}, n.set(req.GetRef(), nodev1.SandboxState_SANDBOX_STATE_RUNNING)
}

func (n *fakeNode) DestroySandbox(_ context.Context, req *nodev1.DestroySandboxRequest) (*nodev1.DestroySandboxResponse, error) {
	delete(n.sandboxes, keyOf(req.GetRef()))
	return &nodev1.DestroySandboxResponse{}, nil
}

func (n *fakeNode) TakeSnapshot(_ context.Context, req *nodev1.TakeSnapshotRequest) (*nodev1.TakeSnapshotResponse, error) {
	info := n.capture(req.GetSnapshotId(), req.GetFull())
	if disk, replaced := n.replacedDisks[keyOf(req.GetRef())]; replaced {
		n.disks[req.GetSnapshotId()], info.DiskId = disk, disk
	}
	return &nodev1.TakeSnapshotResponse{Info: info, EarlierTicks: n.ticks[keyOf(req.GetRef())]}, nil
}

func (n *fakeNode) capture(id string, full bool) *nodev1.SnapshotInfo {
	n.disks[id] = n.disk
	info := &nodev1.SnapshotInfo{Time: timestamppb.New(cmp.Or(n.clock, time.Now())), DiskId: n.disk}
	if full {
		info.Compatibility, n.withMemory = compatibility, append(n.withMemory, id)
	}
	return info
}

func (n *fakeNode) CopySnapshot(_ context.Context, req *nodev1.CopySnapshotRequest) (*nodev1.CopySnapshotResponse, error) {
	n.disks[req.GetTo().GetSnapshotId()] = n.disks[req.GetFrom().GetSnapshotId()]
	info := &nodev1.SnapshotInfo{GuestKernel: n.guestKernel}
	if !req.GetDiskOnly() && !req.GetScrub() && slices.Contains(n.withMemory, req.GetFrom().GetSnapshotId()) {
		info.Compatibility = compatibility
	}
	return &nodev1.CopySnapshotResponse{Info: info, Scrubbed: req.GetScrub() && !n.cannotScrub}, nil
}

func (n *fakeNode) StoreSnapshot(_ context.Context, req *nodev1.StoreSnapshotRequest) (*nodev1.StoreSnapshotResponse, error) {
	id := req.GetSnapshot().GetSnapshotId()
	n.bucket.put(id, n.disks[id])
	return &nodev1.StoreSnapshotResponse{}, nil
}

func (*fakeNode) DeleteSnapshots(context.Context, *nodev1.DeleteSnapshotsRequest) (*nodev1.DeleteSnapshotsResponse, error) {
	return &nodev1.DeleteSnapshotsResponse{}, nil
}

func (n *fakeNode) CheckActivity(_ context.Context, req *nodev1.CheckActivityRequest) (*nodev1.CheckActivityResponse, error) {
	return &nodev1.CheckActivityResponse{Sandbox: n.describe(keyOf(req.GetRef()))}, nil
}

func (n *fakeNode) GetChanges(context.Context, *nodev1.GetChangesRequest) (*nodev1.GetChangesResponse, error) {
	return &nodev1.GetChangesResponse{DiskId: n.disk}, nil
}

func (*fakeNode) ConfigureSandbox(context.Context, *nodev1.ConfigureSandboxRequest) (*nodev1.ConfigureSandboxResponse, error) {
	return &nodev1.ConfigureSandboxResponse{}, nil
}

func (n *fakeNode) GetSandbox(_ context.Context, req *nodev1.GetSandboxRequest) (*nodev1.GetSandboxResponse, error) {
	return &nodev1.GetSandboxResponse{Sandbox: n.describe(keyOf(req.GetRef()))}, n.find(req.GetRef())
}
