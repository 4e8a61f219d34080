package server

import (
	"bytes"
	"context"
	"log"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/guest/internal/fault"
	"github.com/coppice/coppice/guest/internal/machine"
	"github.com/coppice/coppice/guest/internal/pending"
	"github.com/coppice/coppice/guest/internal/process"
	"github.com/coppice/coppice/guest/internal/trust"
	"github.com/coppice/coppice/internal/ids"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
)

const protocolVersion = 1

// Bind gives the sandbox its identity.
func (s *Server) Bind(ctx context.Context, request *guestv1.BindRequest) (*guestv1.BindResponse, error) {
	s.binding.Lock()
	defer s.binding.Unlock()
	if _, err := s.SetClock(ctx, &guestv1.SetClockRequest{Time: request.GetTime()}); err != nil {
		return nil, err
	}
	if err := s.kernel.Reseed(request.GetEntropy()); err != nil {
		return nil, fault.Wrap(err, "reseed the kernel")
	}
	if size := request.GetGrownDiskBytes(); size > 0 {
		if err := machine.GrowRoot(ctx, size); err != nil {
			return nil, fault.Wrap(err, "grow the filesystem")
		}
	}
	if err := machine.SetName(request.GetSessionId()); err != nil {
		return nil, fault.Wrap(err, "set the host name")
	}
	if err := s.saveable.Repair(); err != nil {
		log.Printf("cannot restore the network's bridges: %v", err)
	}
	// Root in the guest can remove the control groups. The host's limits still apply, and the
	// session's files must stay accessible, so this is not fatal.
	if err := s.processes.Limit(request.GetMemoryBytes(), request.GetMaxProcesses()); err != nil {
		log.Printf("cannot limit commands: %v", err)
	}
	if !request.GetContinues() {
		// Undoing an upload can take long, but the survey must not see the connections.
		s.transfers.CloseAll()
		wait := s.connections.CloseAll()
		wait()
	}
	s.defaults.Store(&process.Defaults{
		SessionID: request.GetSessionId(), User: request.GetUser(), Workdir: request.GetWorkdir(), Env: request.GetEnv(),
		TrustsGateway: s.installAuthority(request.GetAuthorityPem(), request.GetEnv()),
	})
	if len(request.GetStart().GetArgs()) > 0 && !s.started {
		// The session must stay accessible even if its start command is broken.
		if _, err := s.processes.Start(ids.StartProcess, request.GetStart(), *s.defaults.Load(), false); err != nil {
			log.Printf("cannot run the start command: %v", err)
		}
		s.started = true
	}
	if request.GetSkipSurvey() {
		return &guestv1.BindResponse{ProtocolVersion: protocolVersion}, nil
	}
	return survey(), nil
}

func survey() *guestv1.BindResponse {
	found := &guestv1.BindResponse{ProtocolVersion: protocolVersion, Alone: machine.Alone()}
	if !found.GetAlone() {
		found.Connections = machine.Connections()
	}
	return found
}

// installAuthority installs the gateway's CA certificate if it has changed, and reports whether one
// is installed. The guest may have broken the files, so a failure is not fatal.
func (s *Server) installAuthority(authority []byte, env map[string]string) bool {
	if len(authority) > 0 && !bytes.Equal(authority, s.authority) {
		if err := trust.Install(authority); err != nil {
			log.Printf("cannot install the gateway's certificate: %v", err)
			return s.authority != nil
		}
		s.authority = authority
		if err := trust.Spread(authority, env); err != nil {
			log.Printf("some programs will not trust the gateway: %v", err)
		}
	}
	return s.authority != nil
}

// Warm pays the one-time costs of Bind and of the first command in advance.
func (s *Server) Warm(ctx context.Context, _ *guestv1.WarmRequest) (*guestv1.WarmResponse, error) {
	machine.WarmNames()
	s.processes.WarmUp(ctx)
	return &guestv1.WarmResponse{Found: survey()}, nil
}

// SetClock corrects the wall clock.
func (s *Server) SetClock(_ context.Context, request *guestv1.SetClockRequest) (*guestv1.SetClockResponse, error) {
	if request.GetTime() == nil {
		return &guestv1.SetClockResponse{}, nil
	}
	return &guestv1.SetClockResponse{}, fault.Wrap(s.kernel.SetClock(request.GetTime().AsTime()), "set the clock")
}

// Flush writes dirty file data to the disk.
func (s *Server) Flush(ctx context.Context, req *guestv1.FlushRequest) (*guestv1.FlushResponse, error) {
	alone := machine.Alone()
	unix.Sync()
	flushed := &guestv1.FlushResponse{Alone: alone, Traffic: s.processes.Written() + machine.SegmentsSent()}
	if req.GetForCheckpoint() {
		flushed.CheckpointObstacle = s.saveable.Obstacle(ctx)
		pending.ProtectPipeOpens()
	}
	return flushed, nil
}

// FindPendingWork looks for a process that will continue by itself.
func (*Server) FindPendingWork(ctx context.Context, _ *guestv1.FindPendingWorkRequest) (*guestv1.FindPendingWorkResponse, error) {
	return pending.Find(ctx), nil
}

// WaitOutOfMemory waits until a command is killed for lack of memory.
func (s *Server) WaitOutOfMemory(ctx context.Context, request *guestv1.WaitOutOfMemoryRequest) (*guestv1.WaitOutOfMemoryResponse, error) {
	kill, err := s.processes.NextOutOfMemoryKill(ctx, request.GetAfter())
	return &guestv1.WaitOutOfMemoryResponse{Kill: kill}, status.FromContextError(err).Err()
}
