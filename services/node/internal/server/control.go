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
	return &nodev1.GetSandboxResponse{Sandbox: found.Status()}, nil
}

// ConfigureSandbox implements nodev1.SandboxServiceServer.
func (s *Server) ConfigureSandbox(_ context.Context, req *nodev1.ConfigureSandboxRequest) (*nodev1.ConfigureSandboxResponse, error) {
	found, err := s.roster.find(req.GetRef())
	if err != nil {
		return nil, err
	}
	return &nodev1.ConfigureSandboxResponse{}, found.Configure(req.GetRules())
}

// PauseSandbox implements nodev1.SandboxServiceServer.
func (s *Server) PauseSandbox(_ context.Context, req *nodev1.PauseSandboxRequest) (*nodev1.PauseSandboxResponse, error) {
	found, err := s.roster.find(req.GetRef())
	if err != nil {
		return nil, err
	}
	return &nodev1.PauseSandboxResponse{}, found.Pause(req.GetStep())
}

// ResumeSandbox implements nodev1.SandboxServiceServer.
func (s *Server) ResumeSandbox(_ context.Context, req *nodev1.ResumeSandboxRequest) (*nodev1.ResumeSandboxResponse, error) {
	found, err := s.roster.findNewest(req.GetRef())
	if err != nil {
		return nil, err
	}
	return &nodev1.ResumeSandboxResponse{}, found.Resume(req.GetStep())
}
