package server

import (
	"context"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

// GetSandbox implements nodev1.SandboxServiceServer.
func (s *Server) GetSandbox(_ context.Context, req *nodev1.GetSandboxRequest) (*nodev1.GetSandboxResponse, error) {
	found, err := s.roster.find(req.GetRef())
	if err != nil {
		return nil, err
	}
	return found.Describe(), nil
}

// ListSandboxes implements nodev1.SandboxServiceServer.
func (s *Server) ListSandboxes(context.Context, *nodev1.ListSandboxesRequest) (*nodev1.ListSandboxesResponse, error) {
	list := &nodev1.ListSandboxesResponse{Starting: s.roster.starting()}
	for _, one := range s.roster.all() {
		list.Sandboxes = append(list.Sandboxes, one.Status())
	}
	return list, nil
}

// CheckActivity implements nodev1.SandboxServiceServer.
func (s *Server) CheckActivity(_ context.Context, req *nodev1.CheckActivityRequest) (*nodev1.CheckActivityResponse, error) {
	found, err := s.roster.find(req.GetRef())
	if err != nil {
		return nil, err
	}
	found.CheckActivity(req)
	return &nodev1.CheckActivityResponse{Sandbox: found.Status()}, nil
}

// ConfigureSandbox implements nodev1.SandboxServiceServer.
func (s *Server) ConfigureSandbox(_ context.Context, req *nodev1.ConfigureSandboxRequest) (*nodev1.ConfigureSandboxResponse, error) {
	found, err := s.roster.find(req.GetRef())
	if err != nil {
		return nil, err
	}
	return &nodev1.ConfigureSandboxResponse{}, found.Configure(req.GetRules(), req.GetSchedule())
}

// PauseSandbox implements nodev1.SandboxServiceServer.
func (s *Server) PauseSandbox(ctx context.Context, req *nodev1.PauseSandboxRequest) (*nodev1.PauseSandboxResponse, error) {
	found, err := s.roster.find(req.GetRef())
	if err != nil {
		return nil, err
	}
	return &nodev1.PauseSandboxResponse{}, found.PauseIfIdle(ctx, req.GetStep(), req.GetIfIdleFor().AsDuration())
}

// ResumeSandbox implements nodev1.SandboxServiceServer.
func (s *Server) ResumeSandbox(ctx context.Context, req *nodev1.ResumeSandboxRequest) (*nodev1.ResumeSandboxResponse, error) {
	found, err := s.roster.findNewest(req.GetRef())
	if err != nil {
		return nil, err
	}
	return &nodev1.ResumeSandboxResponse{}, found.Resume(ctx, req.GetStep())
}
