package server

import (
	"context"
	"net"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"

	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/node/internal/autosnapshot"
	"github.com/coppice/coppice/services/node/internal/fake"
	"github.com/coppice/coppice/services/node/internal/heartbeat"
	"github.com/coppice/coppice/services/node/internal/images"
	"github.com/coppice/coppice/services/node/internal/pool"
	"github.com/coppice/coppice/services/node/internal/registry"
	"github.com/coppice/coppice/services/node/internal/sandbox"
	"github.com/coppice/coppice/services/node/internal/viewer"
	"github.com/coppice/coppice/services/node/internal/volume"
)

// maxSessions is how many sandboxes of fake.Size fit on a test node.
const maxSessions = 3

var errInjected = status.Error(codes.Internal, "injected failure")

// blank is a disk snapshot that every test node has.
var blank = &nodev1.SnapshotRef{SessionId: "parent", SnapshotId: "blank"}

// node is the node service on a fake machine, with a gRPC client for it.
type node struct {
	*fake.Machine
	t         *testing.T
	server    *Server
	conn      *grpc.ClientConn
	client    nodev1.SandboxServiceClient
	scheduler *fakeScheduler
}

func newNode(t *testing.T) *node { return startNode(t, false) }

// startNode makes the test parallel.
func startNode(t *testing.T, inFleet bool) *node {
	t.Parallel()
	n := &node{Machine: fake.NewMachine(t), t: t, scheduler: &fakeScheduler{reports: make(chan pendingReport)}}
	n.restart(inFleet)
	vol := n.server.Host.Volume
	require.NoError(t, vol.Build(vol.Snapshot(blank.GetSessionId(), blank.GetSnapshotId()), func(staged volume.Image) error {
		if err := vol.CloneDisk(vol.Template(fake.TemplateDigest), staged); err != nil {
			return err
		}
		return staged.WriteInfo(&nodev1.SnapshotInfo{Size: fake.Size(), DiskId: "blank"})
	}))
	return n
}

// restart starts the node service, killing its previous run.
func (n *node) restart(inFleet bool) {
	t, host := n.t, n.NewHost()
	host.InFleet = inFleet
	records, err := sandbox.ReadRecords(host.Volume)
	require.NoError(t, err)
	adopted, err := host.Adopt(t.Context(), records)
	require.NoError(t, err)

	s := &Server{Host: host, Images: &images.Images{Volume: host.Volume, Runtimes: host.Runtimes, Snapshotter: fakeSnapshotter{}}}
	s.Registry = registry.New(host, &coppicev1.Size{Cpus: 64, MemoryBytes: maxSessions * fake.Size().GetMemoryBytes(), DiskBytes: fake.VolumeSize}, adopted)
	s.Viewers = viewer.New(viewer.BootOn(host, s.Images, s.Registry.Find))
	s.Pool, err = pool.New(host, s.Images)
	require.NoError(t, err)
	s.Ticks, err = autosnapshot.New("node", s.Registry, host.Volume)
	require.NoError(t, err)
	if inFleet {
		s.Lease = &heartbeat.Lease{}
	}
	s.Reporter = &heartbeat.Reporter{Fleet: n.scheduler, Host: host, Registry: s.Registry, Pool: s.Pool, Images: s.Images, Lease: s.Lease}

	listener, grpcServer := bufconn.Listen(4096), s.GRPC()
	go func() { _ = grpcServer.Serve(listener) }()
	conn, err := grpc.NewClient("passthrough:node", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }))
	require.NoError(t, err)
	t.Cleanup(func() {
		conn.Close()
		grpcServer.Stop()
	})
	n.server, n.conn, n.client = s, conn, nodev1.NewSandboxServiceClient(conn)
}

// background runs one of the service's loops until the test ends.
func (n *node) background(loop func(context.Context)) {
	var done sync.WaitGroup
	done.Go(func() { loop(n.t.Context()) })
	n.t.Cleanup(done.Wait)
}

func ref(session string, generation uint64) *nodev1.SandboxRef {
	return &nodev1.SandboxRef{Organisation: "org-" + session, SessionId: session, Generation: generation}
}

func startRequest(ref *nodev1.SandboxRef) *nodev1.StartSandboxRequest {
	return &nodev1.StartSandboxRequest{Ref: ref, Size: fake.Size(), Template: &nodev1.Template{Digest: fake.TemplateDigest}, Snapshot: blank}
}

func (n *node) startWith(req *nodev1.StartSandboxRequest) error {
	_, err := n.client.StartSandbox(n.t.Context(), req)
	return err
}

func (n *node) start(ref *nodev1.SandboxRef) error { return n.startWith(startRequest(ref)) }

func (n *node) pause(ref *nodev1.SandboxRef, step uint64) error {
	_, err := n.client.PauseSandbox(n.t.Context(), &nodev1.PauseSandboxRequest{Ref: ref, Step: step})
	return err
}

func (n *node) resume(ref *nodev1.SandboxRef, step uint64) error {
	_, err := n.client.ResumeSandbox(n.t.Context(), &nodev1.ResumeSandboxRequest{Ref: ref, Step: step})
	return err
}

func (n *node) snapshot(req *nodev1.TakeSnapshotRequest) error {
	_, err := n.client.TakeSnapshot(n.t.Context(), req)
	return err
}

func (n *node) destroy(ref *nodev1.SandboxRef) error {
	_, err := n.client.DestroySandbox(n.t.Context(), &nodev1.DestroySandboxRequest{Ref: ref})
	return err
}

// write makes a call through the relay that replaces the guest's text.
func (n *node) write(ref *nodev1.SandboxRef, text string) error {
	return fake.WriteCall(text)(rpc.WithSandbox(n.t.Context(), ref.GetSessionId(), ref.GetGeneration()), n.conn)
}

func requireCode(t *testing.T, want codes.Code, err error) {
	t.Helper()
	require.Equal(t, want, status.Code(err), "error: %v", err)
}

// fakeSnapshotter accepts deletions.
type fakeSnapshotter struct {
	snapshotterv1.SnapshotterServiceClient
}

func (fakeSnapshotter) Delete(context.Context, *snapshotterv1.DeleteRequest, ...grpc.CallOption) (*snapshotterv1.DeleteResponse, error) {
	return &snapshotterv1.DeleteResponse{}, nil
}

func (fakeSnapshotter) CancelTransfers(context.Context, *snapshotterv1.CancelTransfersRequest, ...grpc.CallOption) (*snapshotterv1.CancelTransfersResponse, error) {
	return &snapshotterv1.CancelTransfersResponse{}, nil
}

// fakeScheduler holds each report until the test answers it.
type fakeScheduler struct {
	nodev1.FleetServiceClient
	reports chan pendingReport
	// stopped is closed when the test ends.
	stopped <-chan struct{}
}

type pendingReport struct {
	request  *nodev1.ReportRequest
	response chan *nodev1.ReportResponse
}

// Report ignores the report's timeout, so that tests do not depend on the machine's speed.
func (s *fakeScheduler) Report(_ context.Context, req *nodev1.ReportRequest, _ ...grpc.CallOption) (*nodev1.ReportResponse, error) {
	report := pendingReport{req, make(chan *nodev1.ReportResponse, 1)}
	for reports := s.reports; ; reports = nil {
		select {
		case reports <- report:
		case response := <-report.response:
			return response, nil
		case <-s.stopped:
			return nil, context.Canceled
		}
	}
}
