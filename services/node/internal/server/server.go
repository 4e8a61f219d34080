// Package server implements the node's gRPC API, and relays clients' calls to guests.
package server

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/arch"
	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/node/internal/autosnapshot"
	"github.com/coppice/coppice/services/node/internal/heartbeat"
	"github.com/coppice/coppice/services/node/internal/images"
	"github.com/coppice/coppice/services/node/internal/pool"
	"github.com/coppice/coppice/services/node/internal/registry"
	"github.com/coppice/coppice/services/node/internal/sandbox"
	"github.com/coppice/coppice/services/node/internal/viewer"
)

// Server implements nodev1.SandboxServiceServer.
type Server struct {
	nodev1.UnimplementedSandboxServiceServer
	Host     *sandbox.Host
	Registry *registry.Registry
	Pool     *pool.Pool
	Images   *images.Images
	Viewers  *viewer.Viewers
	Reporter *heartbeat.Reporter
	Ticks    *autosnapshot.Service
	// Lease is nil outside a fleet.
	Lease *heartbeat.Lease
}

// GRPC returns a gRPC server with the node's API and the relay to its guests.
func (s *Server) GRPC(options ...grpc.ServerOption) *grpc.Server {
	server := rpc.NewServer(append(options, grpc.ForceServerCodecV2(relayCodec{}), grpc.UnknownServiceHandler(s.relay))...)
	nodev1.RegisterSandboxServiceServer(server, s)
	nodev1.RegisterViewServiceServer(server, viewer.Service{Viewers: s.Viewers})
	return server
}

// StartSandbox implements nodev1.SandboxServiceServer.
func (s *Server) StartSandbox(ctx context.Context, req *nodev1.StartSandboxRequest) (*nodev1.StartSandboxResponse, error) {
	sb, err := s.Registry.Start(ctx, req.GetRef(), req.GetSize(), func(ctx context.Context) (*sandbox.Sandbox, error) {
		return s.start(ctx, req)
	})
	if err != nil {
		return nil, err
	}
	return &nodev1.StartSandboxResponse{RuntimeDigest: sb.RuntimeDigest()}, nil
}

func (s *Server) start(ctx context.Context, req *nodev1.StartSandboxRequest) (*sandbox.Sandbox, error) {
	if needed := arch.Of(req.GetTemplate().GetArchitecture()); needed != arch.Native {
		return nil, status.Errorf(codes.FailedPrecondition, "the session's template is for %s, and this node is %s", needed, arch.Native)
	}
	requested := heartbeat.RequestTime(req)
	if s.Lease != nil {
		if err := s.Lease.CheckHeldSince(requested); err != nil {
			return nil, err
		}
	}
	if err := s.Host.Volume.CheckFreeSpace(); err != nil {
		return nil, err
	}
	return s.Pool.Start(ctx, req, func(sb *sandbox.Sandbox) error { return s.bind(ctx, sb, req, requested) })
}

func (s *Server) bind(ctx context.Context, sb *sandbox.Sandbox, req *nodev1.StartSandboxRequest, requested time.Duration) error {
	if s.Lease != nil {
		// Check again. During a slow launch, a partition may have moved the session to another node.
		if err := s.Lease.CheckHeldSince(requested); err != nil {
			return err
		}
		s.Lease.Grant(sb)
	}
	return sb.Bind(ctx, req)
}

// PauseSandbox implements nodev1.SandboxServiceServer.
func (s *Server) PauseSandbox(ctx context.Context, req *nodev1.PauseSandboxRequest) (*nodev1.PauseSandboxResponse, error) {
	sb, err := s.Registry.Find(req.GetRef())
	if err != nil {
		return nil, err
	}
	if req.GetNext() != nil {
		s.Pool.Expect(ctx, req.GetNext())
	}
	return &nodev1.PauseSandboxResponse{}, sb.Pause(ctx, req.GetStep(), req.GetIfIdleFor().AsDuration())
}

// ResumeSandbox implements nodev1.SandboxServiceServer.
func (s *Server) ResumeSandbox(ctx context.Context, req *nodev1.ResumeSandboxRequest) (*nodev1.ResumeSandboxResponse, error) {
	if err := s.Registry.Resume(ctx, req.GetRef(), req.GetStep()); err != nil {
		return nil, err
	}
	return &nodev1.ResumeSandboxResponse{EarlierTicks: s.Ticks.UnreportedBeforeResume(req.GetRef())}, nil
}

// TakeSnapshot implements nodev1.SandboxServiceServer.
func (s *Server) TakeSnapshot(ctx context.Context, req *nodev1.TakeSnapshotRequest) (*nodev1.TakeSnapshotResponse, error) {
	taken, err := s.takeSnapshot(ctx, req)
	if err != nil {
		return nil, err
	}
	taken.EarlierTicks = s.Ticks.UnreportedBefore(req.GetRef(), taken.GetInfo().GetTime().AsTime())
	return taken, nil
}

func (s *Server) takeSnapshot(ctx context.Context, req *nodev1.TakeSnapshotRequest) (*nodev1.TakeSnapshotResponse, error) {
	target := s.Host.Volume.Snapshot(req.GetRef().GetSessionId(), req.GetSnapshotId())
	if target.Exists() {
		info, err := target.Info()
		return &nodev1.TakeSnapshotResponse{Info: info}, err
	}
	sb, err := s.Registry.Find(req.GetRef())
	if err != nil {
		return nil, err
	}
	// Suspends and salvages capture stopped sandboxes, and may use the volume's reserve. So may
	// a disk snapshot: it takes almost no space, and lets a larger, older one be deleted.
	if req.GetFull() && (req.GetScheduled() || sb.State() == nodev1.SandboxState_SANDBOX_STATE_RUNNING) {
		if err := s.Host.Volume.CheckFreeSpace(); err != nil {
			return nil, err
		}
	}
	if req.GetStopFirst() {
		sb.Stop("the session went on in another sandbox")
	}
	if req.GetFull() && req.GetDiskFallback() {
		info, reason, err := sb.CaptureWithFallback(ctx, target)
		return &nodev1.TakeSnapshotResponse{Info: info, MemoryError: reason}, err
	}
	if req.GetFull() && req.GetForFork() {
		info, err := s.Pool.CaptureForFork(ctx, sb, req.GetSnapshotId())
		return &nodev1.TakeSnapshotResponse{Info: info}, err
	}
	info, err := sb.Capture(ctx, target, req.GetFull())
	return &nodev1.TakeSnapshotResponse{Info: info}, err
}

// StoreSnapshot implements nodev1.SandboxServiceServer.
func (s *Server) StoreSnapshot(ctx context.Context, req *nodev1.StoreSnapshotRequest) (*nodev1.StoreSnapshotResponse, error) {
	return &nodev1.StoreSnapshotResponse{}, s.Images.StoreSnapshot(context.WithoutCancel(ctx), req)
}

// DestroySandbox implements nodev1.SandboxServiceServer.
func (s *Server) DestroySandbox(_ context.Context, req *nodev1.DestroySandboxRequest) (*nodev1.DestroySandboxResponse, error) {
	return &nodev1.DestroySandboxResponse{}, s.Registry.Destroy(req.GetRef())
}

// DeleteSnapshots implements nodev1.SandboxServiceServer.
func (s *Server) DeleteSnapshots(ctx context.Context, req *nodev1.DeleteSnapshotsRequest) (*nodev1.DeleteSnapshotsResponse, error) {
	deleted := req.GetSnapshot()
	for _, sb := range s.Registry.All() {
		sb.ForgetSnapshots(s.Host.Volume.Snapshot(deleted.GetSessionId(), deleted.GetSnapshotId()))
		// After this call the schedulers forget that the session was deleted, and would adopt its sandbox.
		if ref := sb.Ref(); deleted.GetSnapshotId() == "" && ref.GetSessionId() == deleted.GetSessionId() {
			if err := s.Registry.Destroy(ref); err != nil {
				return nil, err
			}
		}
	}
	s.Pool.DropSnapshots(deleted)
	// A start that is under way may renew the demand until the snapshot is gone.
	defer s.Pool.DropSnapshots(deleted)
	return &nodev1.DeleteSnapshotsResponse{}, s.Images.DeleteSnapshots(ctx, deleted)
}

// Purge implements nodev1.SandboxServiceServer. It removes all it can, even if a part fails.
func (s *Server) Purge(ctx context.Context, req *nodev1.PurgeRequest) (*nodev1.PurgeResponse, error) {
	org := req.GetOrganisation()
	var group errgroup.Group
	group.Go(func() error {
		_, err := s.Images.Snapshotter.CancelTransfers(ctx, &snapshotterv1.CancelTransfersRequest{Organisation: org})
		return err
	})
	group.Go(func() error { return s.Viewers.StopAll(ctx, org) })
	var sandboxes errgroup.Group
	for _, ref := range s.Registry.RefsOf(org) {
		sandboxes.Go(func() error { return s.Registry.Destroy(ref) })
	}
	err := sandboxes.Wait()
	s.Pool.DropOrganisation(org)
	// Remove the snapshots last, because a sandbox may be writing one until it has ended.
	err = errors.Join(err, s.Images.Purge(ctx, req.GetSessionIds()))
	return &nodev1.PurgeResponse{}, errors.Join(err, group.Wait())
}

// ConfigureSandbox implements nodev1.SandboxServiceServer.
func (s *Server) ConfigureSandbox(_ context.Context, req *nodev1.ConfigureSandboxRequest) (*nodev1.ConfigureSandboxResponse, error) {
	sb, err := s.Registry.Find(req.GetRef())
	if err != nil {
		return nil, err
	}
	return &nodev1.ConfigureSandboxResponse{}, sb.Configure(req.GetRules(), req.GetSchedule())
}

// GetSandbox implements nodev1.SandboxServiceServer.
func (s *Server) GetSandbox(_ context.Context, req *nodev1.GetSandboxRequest) (*nodev1.GetSandboxResponse, error) {
	sb, err := s.Registry.Find(req.GetRef())
	if err != nil {
		return nil, err
	}
	description := sb.Describe()
	description.Sandbox.UnreportedTicks = s.Ticks.Unreported(req.GetRef())
	return description, nil
}

// GetChanges implements nodev1.SandboxServiceServer.
func (s *Server) GetChanges(_ context.Context, req *nodev1.GetChangesRequest) (*nodev1.GetChangesResponse, error) {
	sb, err := s.Registry.Find(req.GetRef())
	if err != nil {
		return nil, err
	}
	return sb.Changes()
}

// CheckActivity implements nodev1.SandboxServiceServer.
func (s *Server) CheckActivity(_ context.Context, req *nodev1.CheckActivityRequest) (*nodev1.CheckActivityResponse, error) {
	sb, err := s.Registry.Find(req.GetRef())
	if err != nil {
		return nil, err
	}
	sb.CheckActivity(req)
	return &nodev1.CheckActivityResponse{Sandbox: sb.Status()}, nil
}

// GetStatus implements nodev1.SandboxServiceServer.
func (s *Server) GetStatus(context.Context, *nodev1.GetStatusRequest) (*nodev1.GetStatusResponse, error) {
	return s.Reporter.Status(), nil
}

// Leave implements nodev1.SandboxServiceServer.
func (s *Server) Leave(_ context.Context, req *nodev1.LeaveRequest) (*nodev1.LeaveResponse, error) {
	s.Reporter.Leave(req)
	return &nodev1.LeaveResponse{}, nil
}
