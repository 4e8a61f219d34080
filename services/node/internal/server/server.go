// Package server is the node's API, and its reports to the scheduler.
package server

import (
	"context"
	"math"
	"runtime"
	"sync/atomic"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/compat"
	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/node/internal/images"
	"github.com/coppice/coppice/services/node/internal/pool"
	"github.com/coppice/coppice/services/node/internal/sandbox"
	"github.com/coppice/coppice/services/node/internal/viewer"
	"github.com/coppice/coppice/services/node/internal/volume"
)

// Server implements nodev1.SandboxServiceServer.
type Server struct {
	nodev1.UnimplementedSandboxServiceServer
	host       *sandbox.Host
	pool       *pool.Pool
	images     *images.Images
	viewers    *viewer.Viewers
	roster     roster
	memorySize uint64
	// diskSize is the volume's at the last report, since it can grow.
	diskSize atomic.Uint64
	lease    lease
	standing standing
}

// New returns a server that starts out with the adopted sandboxes.
func New(host *sandbox.Host, warm *pool.Pool, source *images.Images, adopted []*sandbox.Sandbox) (*Server, error) {
	var system unix.Sysinfo_t
	if err := unix.Sysinfo(&system); err != nil {
		return nil, err
	}
	space, err := host.Volume.Space()
	s := &Server{
		host: host, pool: warm, images: source,
		roster:     roster{sessions: map[string]*tenant{}},
		memorySize: system.Totalram * uint64(system.Unit),
	}
	s.viewers = viewer.New(viewer.BootOn(host, source, s.roster.find))
	s.diskSize.Store(space.Size)
	for _, one := range adopted {
		s.roster.adopt(one)
	}
	return s, err
}

func (s *Server) capacity() *coppicev1.Size {
	return &coppicev1.Size{Cpus: uint32(runtime.NumCPU()), MemoryBytes: s.memorySize, DiskBytes: s.diskSize.Load()}
}

// limit is capacity with overcommit.
func (s *Server) limit() *coppicev1.Size {
	has, over := s.capacity(), s.host.Config
	return &coppicev1.Size{
		Cpus:        uint32(min(float64(has.GetCpus())*over.CPUOvercommit, math.MaxInt32)),
		MemoryBytes: uint64(min(float64(has.GetMemoryBytes())*over.MemoryOvercommit, math.MaxInt64)),
		DiskBytes:   uint64(min(float64(has.GetDiskBytes())*over.DiskOvercommit, math.MaxInt64)),
	}
}

// GRPC returns a gRPC server with the node's API and the relay to its guests.
func (s *Server) GRPC(options ...grpc.ServerOption) *grpc.Server {
	server := rpc.NewServer(append(options, grpc.ForceServerCodecV2(relayCodec{}), grpc.UnknownServiceHandler(s.relay))...)
	nodev1.RegisterSandboxServiceServer(server, s)
	nodev1.RegisterViewServiceServer(server, viewer.Service{Viewers: s.viewers})
	return server
}

// StartSandbox implements nodev1.SandboxServiceServer.
func (s *Server) StartSandbox(ctx context.Context, req *nodev1.StartSandboxRequest) (*nodev1.StartSandboxResponse, error) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	wanted := &berth{ref: req.GetRef(), size: req.GetSize(), cancel: cancel, settled: make(chan struct{})}
	b, err := s.roster.claim(req.GetRef(), wanted, s.limit())
	if err != nil {
		return nil, err
	}
	if b == wanted {
		if b.sandbox, b.err = s.start(ctx, req); b.err != nil {
			s.roster.vacate(req.GetRef())
		}
		close(b.settled)
	}
	<-b.settled
	if b.err != nil {
		return nil, b.err
	}
	return &nodev1.StartSandboxResponse{RuntimeDigest: b.sandbox.RuntimeDigest()}, nil
}

func (s *Server) start(ctx context.Context, req *nodev1.StartSandboxRequest) (*sandbox.Sandbox, error) {
	asked := askedAt(req)
	if err := s.checkLease(asked); err != nil {
		return nil, err
	}
	if err := s.host.Volume.Admit(); err != nil {
		return nil, err
	}
	started, err := s.launch(ctx, req)
	if err != nil {
		return nil, err
	}
	// A fetch can outlast a partition, in which the session was started elsewhere.
	if err = s.checkLease(asked); err == nil {
		s.lease.grant(started)
		err = started.Bind(ctx, req)
	}
	if err != nil {
		started.Discard()
		return nil, err
	}
	// A create is in a hurry, and has no snapshot to be compared with.
	if req.GetSnapshot() != nil {
		started.Settle()
	}
	return started, nil
}

func (s *Server) launch(ctx context.Context, req *nodev1.StartSandboxRequest) (launched *sandbox.Sandbox, err error) {
	digest := req.GetTemplate().GetDigest()
	if req.GetSnapshot() == nil {
		return s.pool.Take(ctx, pool.ShapeOf(digest, req.GetSize()))
	}
	err = s.images.UseSnapshot(ctx, req.GetSnapshot(), digest, func(image volume.Image, info *nodev1.SnapshotInfo) error {
		if err := compat.Check(info, s.host.Driver.Host, req.GetDiskOnly()); err != nil {
			return err
		}
		size := proto.CloneOf(req.GetSize())
		size.DiskBytes = max(size.GetDiskBytes(), info.GetSize().GetDiskBytes())
		spec := sandbox.Spec{
			Size:           size,
			TemplateDigest: digest,
			From:           image,
			WithMemory:     len(info.GetCompatibility()) > 0 && !req.GetDiskOnly(),
			GuestKernel:    info.GetGuestKernel(),
			DiskID:         info.GetDiskId(),
		}
		if spec.WithMemory {
			spec.Runtime, spec.Compatibility = info.GetRuntimeDigest(), info.GetCompatibility()
		}
		launched, err = s.host.Launch(ctx, spec)
		return err
	})
	return launched, err
}

// DestroySandbox implements nodev1.SandboxServiceServer.
func (s *Server) DestroySandbox(_ context.Context, req *nodev1.DestroySandboxRequest) (*nodev1.DestroySandboxResponse, error) {
	if b := s.roster.retire(req.GetRef()); b != nil {
		b.cancel()
		<-b.settled
		if b.sandbox != nil {
			if err := b.sandbox.Destroy(); err != nil {
				return nil, err
			}
		}
		s.roster.vacate(req.GetRef())
		if s.host.Leased {
			// Placement may be passing the node over for being full.
			s.host.Notify()
		}
	}
	return &nodev1.DestroySandboxResponse{}, nil
}

// GetChanges implements nodev1.SandboxServiceServer.
func (s *Server) GetChanges(_ context.Context, req *nodev1.GetChangesRequest) (*nodev1.GetChangesResponse, error) {
	found, err := s.roster.find(req.GetRef())
	if err != nil {
		return nil, err
	}
	return found.Changes()
}

// TakeSnapshot implements nodev1.SandboxServiceServer.
func (s *Server) TakeSnapshot(ctx context.Context, req *nodev1.TakeSnapshotRequest) (*nodev1.TakeSnapshotResponse, error) {
	target := s.host.Volume.Snapshot(req.GetRef().GetSessionId(), req.GetSnapshotId())
	if target.Exists() {
		info, err := target.Info()
		return &nodev1.TakeSnapshotResponse{Info: info}, err
	}
	found, err := s.roster.find(req.GetRef())
	if err != nil {
		return nil, err
	}
	// The reserve is there for suspends and salvages, which take stopped sandboxes. A
	// disk snapshot takes next to no space, and lets an older one that holds much go.
	if req.GetFull() && (req.GetScheduled() || found.Status().GetState() == nodev1.SandboxState_SANDBOX_STATE_RUNNING) {
		if err := s.host.Volume.Admit(); err != nil {
			return nil, err
		}
	}
	if req.GetEnd() {
		found.Stop("the session went on in another sandbox")
	}
	if req.GetFull() && req.GetDiskFallback() {
		info, problem, err := found.CaptureWhatItCan(ctx, target)
		return &nodev1.TakeSnapshotResponse{Info: info, MemoryProblem: problem}, err
	}
	info, err := found.Capture(ctx, target, req.GetFull())
	return &nodev1.TakeSnapshotResponse{Info: info}, err
}

// StoreSnapshot implements nodev1.SandboxServiceServer.
func (s *Server) StoreSnapshot(ctx context.Context, req *nodev1.StoreSnapshotRequest) (*nodev1.StoreSnapshotResponse, error) {
	return &nodev1.StoreSnapshotResponse{}, s.images.StoreSnapshot(context.WithoutCancel(ctx), req)
}

// DeleteSnapshots implements nodev1.SandboxServiceServer.
func (s *Server) DeleteSnapshots(ctx context.Context, req *nodev1.DeleteSnapshotsRequest) (*nodev1.DeleteSnapshotsResponse, error) {
	deleted := req.GetSnapshot()
	for _, one := range s.roster.all() {
		one.Forget(s.host.Volume.Snapshot(deleted.GetSessionId(), deleted.GetSnapshotId()))
		// Once this call has been answered, no scheduler remembers that the session was deleted.
		if ref := one.Status().GetRef(); deleted.GetSnapshotId() == "" && ref.GetSessionId() == deleted.GetSessionId() {
			if _, err := s.DestroySandbox(ctx, &nodev1.DestroySandboxRequest{Ref: ref}); err != nil {
				return nil, err
			}
		}
	}
	return &nodev1.DeleteSnapshotsResponse{}, s.images.DeleteSnapshots(ctx, deleted)
}
