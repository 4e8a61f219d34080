package lifecycle

import (
	"cmp"
	"context"
	"maps"
	"path"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/testbed"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const org = "acme"

var compatibility = map[string]string{"driver": "fake"}

// rig is a manager on a real Redis, with a node that only keeps books.
type rig struct {
	*Manager
	t    *testing.T
	node *fakeNode
	stop context.CancelFunc
}

func newRig(t *testing.T) *rig {
	db, err := store.Open(config.Redis{URL: testbed.Redis(t)})
	require.NoError(t, err)
	require.NoError(t, db.EnsureOrganisation(t.Context(), org))
	go db.Listen(t.Context())

	node := &fakeNode{address: "unix:" + filepath.Join(testbed.Dir(t), "node"), sandboxes: map[sandboxKey]nodev1.SandboxState{}, disks: map[string]string{}}
	server := rpc.NewServer(grpc.UnaryInterceptor(node.intercept))
	nodev1.RegisterSandboxServiceServer(server, node)
	listener, err := rpc.Listen(node.address)
	require.NoError(t, err)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)

	r := &rig{t: t, node: node}
	r.start(db)
	return r
}

// start runs a new scheduler, whose operations stop when r.stop is called.
func (r *rig) start(db *store.Store) {
	life, stop := context.WithCancel(r.t.Context())
	r.Manager, r.stop = New(life, db, fleet.New(db, time.Minute, nil), Peers{Ledger: noLedger{}}, config.Default().Scheduler), stop
	r.report()
}

func (r *rig) report() {
	request := &nodev1.ReportRequest{
		Status: &nodev1.NodeStatus{
			Address: r.node.address,
			Node:    &coppicev1.Node{Id: "n", Compatibility: compatibility, Capacity: &coppicev1.Size{Cpus: 8, MemoryBytes: 1 << 40, DiskBytes: 1 << 40}},
		},
		Templates: map[string]*nodev1.Template{"base": {Digest: "d"}},
	}
	for key, state := range r.node.snapshot() {
		request.Sandboxes = append(request.Sandboxes, &nodev1.Sandbox{
			Ref: &nodev1.SandboxRef{Organisation: org, SessionId: key.session, Generation: key.generation}, State: state,
		})
	}
	_, err := r.Report(r.t.Context(), request)
	require.NoError(r.t, err)
}

func (r *rig) create(req *coppicev1.CreateSessionRequest) string {
	session, err := r.Create(r.t.Context(), org, req)
	require.NoError(r.t, err)
	return session.GetId()
}

func (r *rig) read(id string) *store.Session {
	session, err := r.store.Session(r.t.Context(), org, id)
	require.NoError(r.t, err)
	return session
}

// tick takes a scheduled snapshot, and returns its id.
func (r *rig) tick(id string, full bool) string {
	taken, err := r.Tick(r.t.Context(), &nodev1.TickRequest{Ref: r.read(id).Sandbox(), Full: full})
	require.NoError(r.t, err)
	require.True(r.t, taken)
	return r.read(id).GetHeadSnapshotId()
}

// awaitSession waits until a session has no operation, and is as ready wants it.
func (r *rig) awaitSession(id string, ready func(*store.Session) bool) *store.Session {
	ctx, cancel := context.WithTimeout(r.t.Context(), time.Minute)
	defer cancel()
	session, err := r.await(ctx, org, id, func(s *store.Session) bool { return idle(s) && ready(s) })
	require.NoError(r.t, err)
	return session
}

func (r *rig) history(id string) retention.History {
	history, err := r.store.History(r.t.Context(), r.read(id))
	require.NoError(r.t, err)
	return history
}

func (r *rig) events(id string) (types []coppicev1.EventType) {
	events, err := r.store.Events(r.t.Context(), org, id, "")
	require.NoError(r.t, err)
	for _, event := range events {
		types = append(types, event.GetType())
	}
	return types
}

// sandboxesOf is the states of a session's sandboxes, by generation.
func (r *rig) sandboxesOf(id string) map[uint64]nodev1.SandboxState {
	found := map[uint64]nodev1.SandboxState{}
	for key, state := range r.node.snapshot() {
		if key.session == id {
			found[key.generation] = state
		}
	}
	return found
}

type noLedger struct {
	snapshotterv1.LedgerServiceClient
}

func (noLedger) PutEntry(context.Context, *snapshotterv1.PutEntryRequest, ...grpc.CallOption) (*snapshotterv1.PutEntryResponse, error) {
	return &snapshotterv1.PutEntryResponse{}, nil
}

func (noLedger) GetEntry(context.Context, *snapshotterv1.GetEntryRequest, ...grpc.CallOption) (*snapshotterv1.GetEntryResponse, error) {
	return &snapshotterv1.GetEntryResponse{}, nil
}

func (noLedger) DeleteEntry(context.Context, *snapshotterv1.DeleteEntryRequest, ...grpc.CallOption) (*snapshotterv1.DeleteEntryResponse, error) {
	return &snapshotterv1.DeleteEntryResponse{}, nil
}

type sandboxKey struct {
	session    string
	generation uint64
}

func keyOf(ref *nodev1.SandboxRef) sandboxKey {
	return sandboxKey{ref.GetSessionId(), ref.GetGeneration()}
}

type fakeNode struct {
	nodev1.UnimplementedSandboxServiceServer
	address string

	mu        sync.Mutex
	sandboxes map[sandboxKey]nodev1.SandboxState
	// disk is the id of every sandbox's disk.
	disk string
	// disks holds what that was at each snapshot.
	disks map[string]string
	// idleFor is how long every sandbox has been idle.
	idleFor time.Duration
	// checkedIdleFor is what a check says of that. A call can come between it and a pause.
	checkedIdleFor time.Duration
	// clock, if set, is the time of snapshots.
	clock time.Time
	// after runs when a call has had its effect, and its error is the call's.
	after func(method string) error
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

// onCall has do run once, after the count-th call of a method from now.
func (n *fakeNode) onCall(method string, count int, do func() error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.after = func(called string) error {
		if called == method {
			if count--; count == 0 {
				return do()
			}
		}
		return nil
	}
}

// alter changes the node's fields.
func (n *fakeNode) alter(change func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	change()
}

func (n *fakeNode) snapshot() map[sandboxKey]nodev1.SandboxState {
	n.mu.Lock()
	defer n.mu.Unlock()
	return maps.Clone(n.sandboxes)
}

func (n *fakeNode) set(ref *nodev1.SandboxRef, state nodev1.SandboxState) error {
	if _, ok := n.sandboxes[keyOf(ref)]; !ok {
		return status.Error(codes.NotFound, "no such sandbox")
	}
	n.sandboxes[keyOf(ref)] = state
	return nil
}

func (n *fakeNode) StartSandbox(_ context.Context, req *nodev1.StartSandboxRequest) (*nodev1.StartSandboxResponse, error) {
	for key, state := range n.sandboxes {
		if key.session == req.GetRef().GetSessionId() && key != keyOf(req.GetRef()) && state == nodev1.SandboxState_SANDBOX_STATE_RUNNING {
			return nil, status.Error(codes.Internal, "a second live sandbox was asked for")
		}
	}
	n.sandboxes[keyOf(req.GetRef())] = nodev1.SandboxState_SANDBOX_STATE_RUNNING
	n.disk = n.disks[req.GetSnapshot().GetSnapshotId()]
	return &nodev1.StartSandboxResponse{}, nil
}

func (n *fakeNode) PauseSandbox(_ context.Context, req *nodev1.PauseSandboxRequest) (*nodev1.PauseSandboxResponse, error) {
	if n.sandboxes[keyOf(req.GetRef())] == nodev1.SandboxState_SANDBOX_STATE_RUNNING && n.idleFor < req.GetIfIdleFor().AsDuration() {
		return nil, status.Error(codes.Canceled, "not idle")
	}
	return &nodev1.PauseSandboxResponse{}, n.set(req.GetRef(), nodev1.SandboxState_SANDBOX_STATE_PAUSED)
}

func (n *fakeNode) ResumeSandbox(_ context.Context, req *nodev1.ResumeSandboxRequest) (*nodev1.ResumeSandboxResponse, error) {
	return &nodev1.ResumeSandboxResponse{}, n.set(req.GetRef(), nodev1.SandboxState_SANDBOX_STATE_RUNNING)
}

func (n *fakeNode) DestroySandbox(_ context.Context, req *nodev1.DestroySandboxRequest) (*nodev1.DestroySandboxResponse, error) {
	delete(n.sandboxes, keyOf(req.GetRef()))
	return &nodev1.DestroySandboxResponse{}, nil
}

func (n *fakeNode) TakeSnapshot(_ context.Context, req *nodev1.TakeSnapshotRequest) (*nodev1.TakeSnapshotResponse, error) {
	n.disks[req.GetSnapshotId()] = n.disk
	info := &nodev1.SnapshotInfo{Time: timestamppb.New(cmp.Or(n.clock, time.Now())), DiskId: n.disk}
	if req.GetFull() {
		info.Compatibility = compatibility
	}
	return &nodev1.TakeSnapshotResponse{Info: info}, nil
}

func (n *fakeNode) CheckActivity(context.Context, *nodev1.CheckActivityRequest) (*nodev1.CheckActivityResponse, error) {
	return &nodev1.CheckActivityResponse{Sandbox: idleSandbox(n.checkedIdleFor, n.checkedIdleFor)}, nil
}

func (n *fakeNode) GetChanges(context.Context, *nodev1.GetChangesRequest) (*nodev1.GetChangesResponse, error) {
	return &nodev1.GetChangesResponse{DiskId: n.disk}, nil
}

func (*fakeNode) StoreSnapshot(context.Context, *nodev1.StoreSnapshotRequest) (*nodev1.StoreSnapshotResponse, error) {
	return &nodev1.StoreSnapshotResponse{}, nil
}

func (*fakeNode) ConfigureSandbox(context.Context, *nodev1.ConfigureSandboxRequest) (*nodev1.ConfigureSandboxResponse, error) {
	return &nodev1.ConfigureSandboxResponse{}, nil
}

func (n *fakeNode) GetSandbox(_ context.Context, req *nodev1.GetSandboxRequest) (*nodev1.GetSandboxResponse, error) {
	return &nodev1.GetSandboxResponse{Sandbox: &nodev1.Sandbox{State: n.sandboxes[keyOf(req.GetRef())]}}, nil
}
