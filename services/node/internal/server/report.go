package server

import (
	"cmp"
	"context"
	"crypto/rand"
	"log/slog"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/sizes"
	"github.com/coppice/coppice/internal/uptime"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/node/internal/pool"
)

const (
	reportEvery   = 2 * time.Second
	reportTimeout = 10 * time.Second
	// After a failure the next report, which may reach another scheduler, comes sooner.
	retryEvery = 250 * time.Millisecond
)

// Facts is what a node reports that its server does not know by itself.
type Facts struct {
	// Address is where schedulers call it.
	Address       string
	StoresLocally bool
	StorageID     string
	// StorageProblem is why storage cannot be used yet.
	StorageProblem string
	Templates      map[string]*nodev1.Template
}

// standing is how the node stands with the schedulers.
type standing struct {
	mu        sync.Mutex
	facts     Facts
	leaving   bool
	heard     *timestamppb.Timestamp
	complaint string
	// handover names a leaving that takes the history along, and handedOver the last that was completed.
	handover, handedOver string
}

// Learn changes what the node reports.
func (s *Server) Learn(change func(*Facts)) {
	s.standing.mu.Lock()
	defer s.standing.mu.Unlock()
	change(&s.standing.facts)
	s.host.Notify()
}

// Report tells the schedulers about the node until ctx ends.
func (s *Server) Report(ctx context.Context, fleet nodev1.FleetServiceClient) {
	for timeout := reportTimeout; ctx.Err() == nil; {
		wait := reportEvery
		if answer, err := s.reportOnce(ctx, fleet, timeout); err != nil {
			wait = retryEvery
		} else if lease := answer.GetLease().AsDuration(); lease > 0 {
			timeout = min(reportTimeout, lease/3)
		}
		select {
		case <-time.After(wait):
		case <-s.host.Changed:
		case <-ctx.Done():
		}
	}
}

func (s *Server) reportOnce(ctx context.Context, fleet nodev1.FleetServiceClient, timeout time.Duration) (*nodev1.ReportResponse, error) {
	request, sandboxes, sent := s.describe(), s.roster.all(), uptime.Now()
	request.Status.Uptime = durationpb.New(sent)
	for _, one := range sandboxes {
		request.Sandboxes = append(request.Sandboxes, one.Status())
	}
	call, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	answer, err := fleet.Report(call, request, grpc.WaitForReady(true))
	for answer.GetChallenge() != nil {
		request.Challenge = answer.GetChallenge()
		answer, err = fleet.Report(call, request, grpc.WaitForReady(true))
	}
	if err == nil && s.host.Leased {
		s.lease.renew(sent, sandboxes, answer)
	}
	if usual := answer.GetUsual(); usual != nil && sizes.Excess(usual.GetSize(), s.capacity()) == "" {
		s.pool.Expect(pool.ShapeOf(usual.GetTemplateDigest(), usual.GetSize()))
	}

	s.standing.mu.Lock()
	defer s.standing.mu.Unlock()
	complaint := cmp.Or(status.Convert(err).Message(), answer.GetComplaint())
	if complaint != "" && complaint != s.standing.complaint && ctx.Err() == nil {
		slog.Warn("a report to the scheduler did not go well", "error", complaint)
	}
	if s.standing.complaint = complaint; err == nil {
		s.standing.heard = timestamppb.Now()
		s.standing.handedOver = cmp.Or(answer.GetCompletedHandoverId(), s.standing.handedOver)
	}
	return answer, err
}

// describe is a report without its sandboxes.
func (s *Server) describe() *nodev1.ReportRequest {
	s.standing.mu.Lock()
	facts, leaving, handover := s.standing.facts, s.standing.leaving, s.standing.handover
	s.standing.mu.Unlock()

	driver, warm := s.host.Driver, s.pool.Stats()
	space, err := s.host.Volume.Space()
	if err == nil {
		s.diskSize.Store(space.Size)
	}
	templates, _ := s.host.Volume.Templates()
	described := &nodev1.NodeStatus{
		Node: &coppicev1.Node{
			Id:              s.host.Config.ID,
			Problem:         cmp.Or(status.Convert(s.host.Volume.Admit()).Message(), facts.StorageProblem, warm.Problem),
			Isolation:       driver.Name,
			IsolationReason: driver.Reason,
			Compatibility:   driver.Host.Key,
			RuntimeDigest:   s.host.Runtimes.Installed,
			RuntimeVersion:  driver.Runtime.GetVersion(),
			Capacity:        s.capacity(),
			Limit:           s.limit(),
			Promised:        s.roster.promised(),
			FreeDiskBytes:   space.Free,
			Sandboxes:       uint32(len(s.roster.all())),
			PoolHits:        warm.Hits,
			PoolMisses:      warm.Misses,
			TemplateDigests: templates,
			TemplateFetches: s.images.TemplateFetches.Load(),
		},
		Address: facts.Address, StoresLocally: facts.StoresLocally, StorageId: facts.StorageID, Leaving: leaving, HandoverId: handover,
		MountsDisk: driver.Host.MountsDisk, Pressure: pressureOn(space), VolumeId: s.host.Volume.ID, Runtimes: driver.Host.Runtimes,
	}
	for shape, count := range warm.Warm {
		described.Node.WarmSandboxes += uint32(count)
		described.Pools = append(described.Pools, &nodev1.WarmPool{TemplateDigest: shape.TemplateDigest, Size: shape.Size(), Count: uint32(count)})
	}
	return &nodev1.ReportRequest{Status: described, Templates: facts.Templates}
}

// GetStatus implements nodev1.SandboxServiceServer.
func (s *Server) GetStatus(context.Context, *nodev1.GetStatusRequest) (*nodev1.GetStatusResponse, error) {
	described := s.describe().GetStatus()
	described.Node.Sandboxes += s.roster.starting()
	s.standing.mu.Lock()
	defer s.standing.mu.Unlock()
	described.Node.ReportTime = s.standing.heard
	handedOver := s.standing.handover != "" && s.standing.handover == s.standing.handedOver
	return &nodev1.GetStatusResponse{Status: described, Complaint: s.standing.complaint, HandedOver: handedOver}, nil
}

// Leave implements nodev1.SandboxServiceServer.
func (s *Server) Leave(_ context.Context, req *nodev1.LeaveRequest) (*nodev1.LeaveResponse, error) {
	s.standing.mu.Lock()
	defer s.standing.mu.Unlock()
	if req.GetCancel() {
		s.standing.handover = ""
	} else if req.GetStoreHistory() && s.standing.handover == "" {
		s.standing.handover = rand.Text()
	}
	if s.standing.leaving == req.GetCancel() {
		s.standing.leaving = !req.GetCancel()
		s.host.Notify()
	}
	return &nodev1.LeaveResponse{}, nil
}
