package server

import (
	"cmp"
	"context"
	"strconv"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
)

// StartProcess starts a command.
func (s *Server) StartProcess(_ context.Context, request *guestv1.StartProcessRequest) (*guestv1.StartProcessResponse, error) {
	p, err := s.processes.Start(request.GetId(), request.GetCommand(), *s.defaults.Load(), false)
	if err != nil {
		return nil, err
	}
	return &guestv1.StartProcessResponse{Process: p.Describe()}, nil
}

// GetProcess reads a process.
func (s *Server) GetProcess(_ context.Context, request *guestv1.GetProcessRequest) (*guestv1.GetProcessResponse, error) {
	p, err := s.processes.Get(request.GetId())
	if err != nil {
		return nil, err
	}
	return &guestv1.GetProcessResponse{Process: p.Describe()}, nil
}

// ListProcesses lists processes, oldest first.
func (s *Server) ListProcesses(_ context.Context, request *guestv1.ListProcessesRequest) (*guestv1.ListProcessesResponse, error) {
	last, err := strconv.ParseUint(cmp.Or(request.GetPageToken(), "0"), 10, 63)
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, "the page token is not from this list: start again without one")
	}
	page, bytes := &guestv1.ListProcessesResponse{}, 0
	for _, p := range s.processes.After(last) {
		described := p.Describe()
		if described.GetExit() != nil && !request.GetIncludeEnded() {
			continue
		}
		if len(page.Processes) == pageSize(request.GetPageSize()) || bytes > pageBytes {
			page.NextPageToken = strconv.FormatUint(last, 10)
			break
		}
		page.Processes, bytes, last = append(page.Processes, described), bytes+proto.Size(described), p.Number()
	}
	return page, nil
}

// SignalProcess signals a process tree.
func (s *Server) SignalProcess(_ context.Context, request *guestv1.SignalProcessRequest) (*guestv1.SignalProcessResponse, error) {
	return once(s, request.GetCallId(), func() (*guestv1.SignalProcessResponse, error) {
		p, err := s.processes.Get(request.GetId())
		if err != nil {
			return nil, err
		}
		return &guestv1.SignalProcessResponse{}, p.Signal(cmp.Or(unix.Signal(request.GetSignal()), unix.SIGKILL))
	})
}

// ResizeTerminal resizes a process's terminal.
func (s *Server) ResizeTerminal(_ context.Context, request *guestv1.ResizeTerminalRequest) (*guestv1.ResizeTerminalResponse, error) {
	p, err := s.processes.Get(request.GetId())
	if err != nil {
		return nil, err
	}
	return &guestv1.ResizeTerminalResponse{}, p.Resize(request.GetSize())
}
