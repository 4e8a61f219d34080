package server

import (
	"context"
	"log/slog"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	reportEvery   = 2 * time.Second
	reportTimeout = 10 * time.Second
)

// Report tells the schedulers about the node until ctx ends.
func (s *Server) Report(ctx context.Context, fleet nodev1.FleetServiceClient, templates map[string]*nodev1.Template, storesLocally bool) {
	for ctx.Err() == nil {
		request := s.report()
		request.Templates, request.Status.StoresLocally = templates, storesLocally
		call, cancel := context.WithTimeout(ctx, reportTimeout)
		if _, err := fleet.Report(call, request, grpc.WaitForReady(true)); err != nil && ctx.Err() == nil {
			slog.Warn("could not report to the scheduler", "error", err)
		}
		cancel()
		select {
		case <-time.After(reportEvery):
		case <-s.host.Changed:
		case <-ctx.Done():
		}
	}
}

func (s *Server) report() *nodev1.ReportRequest {
	var sandboxes []*nodev1.Sandbox
	for _, one := range s.roster.all() {
		sandboxes = append(sandboxes, one.Status())
	}
	driver, warm := s.host.Driver, s.pool.Stats()
	node := &coppicev1.Node{
		Id:              s.host.Config.ID,
		Problem:         warm.Problem,
		Isolation:       driver.Name,
		IsolationReason: driver.Reason,
		Compatibility:   driver.Host.Key,
		Capacity:        s.capacity,
		Sandboxes:       uint32(len(sandboxes)),
		WarmSandboxes:   uint32(warm.Warm),
		PoolHits:        warm.Hits,
		PoolMisses:      warm.Misses,
	}
	space, _ := s.host.Volume.Space()
	node.FreeDiskBytes = space.Free
	if err := s.host.Volume.Admit(); err != nil {
		node.Problem = status.Convert(err).Message()
	}
	return &nodev1.ReportRequest{
		Status:    &nodev1.NodeStatus{Node: node, Address: s.host.Config.Listen, MountsDisk: driver.Host.MountsDisk, Pressure: pressureOn(space)},
		Sandboxes: sandboxes,
	}
}
