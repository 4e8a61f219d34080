package server

import (
	"context"
	"errors"
	"io"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/guest/internal/port"
	"github.com/coppice/coppice/guest/internal/process"
	"github.com/coppice/coppice/guest/internal/stream"
	"github.com/coppice/coppice/guest/internal/transfer"
	"github.com/coppice/coppice/internal/ids"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// useTransfer returns the file transfer or connection with an id, or nil.
func (s *Server) useTransfer(id string) (_ *transfer.Transfer, done func()) {
	if found, done := s.transfers.Use(id); found != nil {
		return found, done
	}
	return s.connections.Use(id)
}

// process returns the command with an id that useTransfer did not find.
func (s *Server) process(id string) (*process.Process, error) {
	if ids.Connection.Is(id) {
		return nil, port.ErrClosed
	}
	return s.processes.Get(id)
}

// CloseTransfer frees a transfer or a connection.
func (s *Server) CloseTransfer(_ context.Context, request *guestv1.CloseTransferRequest) (*guestv1.CloseTransferResponse, error) {
	s.transfers.Close(request.GetId())
	s.connections.Close(request.GetId())
	return &guestv1.CloseTransferResponse{}, nil
}

// ReadOutput streams the output of a command, a download or a connection.
func (s *Server) ReadOutput(request *guestv1.ReadOutputRequest, call guestv1.WorkService_ReadOutputServer) error {
	at := stream.Offsets{request.GetCursor().GetStdoutOffset(), request.GetCursor().GetStderrOffset()}
	if request.GetStart() != nil {
		p, err := s.processes.Start(request.GetId(), request.GetStart(), *s.defaults.Load(), true)
		if err != nil {
			return err
		}
		return attachProcess(call, p, at)
	}
	if transfer, done := s.useTransfer(request.GetId()); transfer != nil {
		defer done()
		if transfer.Output == nil {
			return status.Error(codes.FailedPrecondition, "this id names an upload: use a new one to read")
		}
		return sendDownload(call, transfer.Output, at)
	}
	p, err := s.process(request.GetId())
	if err != nil {
		return err
	}
	if !request.GetObserve() {
		return attachProcess(call, p, at)
	}
	reader, err := p.Output.Observe(at)
	if err != nil {
		return err
	}
	return sendProcess(call, p, reader, at)
}

func attachProcess(call guestv1.WorkService_ReadOutputServer, p *process.Process, at stream.Offsets) error {
	reader, err := p.Output.Attach(at)
	if err != nil {
		return err
	}
	defer reader.Close()
	return sendProcess(call, p, reader, at)
}

func sendProcess(call guestv1.WorkService_ReadOutputServer, p *process.Process, reader *stream.Reader, at stream.Offsets) error {
	output := &coppicev1.Output{Step: &coppicev1.Output_Process{Process: p.Describe()}}
	for {
		if err := send(call, output, at); err != nil {
			return err
		}
		chunk, err := reader.Next(call.Context())
		if errors.Is(err, io.EOF) {
			return send(call, &coppicev1.Output{Step: &coppicev1.Output_Exit{Exit: p.Describe().GetExit()}}, at)
		}
		if err != nil {
			return err
		}
		output, at = outputOf(chunk), chunk.Next
	}
}

func sendDownload(call guestv1.WorkService_ReadOutputServer, output *stream.Output, at stream.Offsets) error {
	reader, err := output.Attach(at)
	if err != nil {
		return err
	}
	defer reader.Close()
	for {
		chunk, err := reader.Next(call.Context())
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		if chunk.Data == nil {
			return status.Error(codes.OutOfRange, "the transfer no longer holds the bytes at this offset: read from there under a new request id")
		}
		if err := send(call, outputOf(chunk), chunk.Next); err != nil {
			return err
		}
	}
}

func outputOf(chunk stream.Chunk) *coppicev1.Output {
	switch {
	case chunk.Data == nil:
		gap := &coppicev1.Gap{StdoutBytes: chunk.Gap[stream.Stdout], StderrBytes: chunk.Gap[stream.Stderr]}
		return &coppicev1.Output{Step: &coppicev1.Output_Gap{Gap: gap}}
	case chunk.Pipe == stream.Stdout:
		return &coppicev1.Output{Step: &coppicev1.Output_Stdout{Stdout: chunk.Data}}
	default:
		return &coppicev1.Output{Step: &coppicev1.Output_Stderr{Stderr: chunk.Data}}
	}
}

func send(call guestv1.WorkService_ReadOutputServer, output *coppicev1.Output, next stream.Offsets) error {
	output.Cursor = &coppicev1.Cursor{StdoutOffset: next[stream.Stdout], StderrOffset: next[stream.Stderr]}
	return call.Send(&guestv1.ReadOutputResponse{Output: output})
}

// WriteInput writes the input of a command, an upload or a connection.
func (s *Server) WriteInput(ctx context.Context, request *guestv1.WriteInputRequest) (*guestv1.WriteInputResponse, error) {
	var input *stream.Input
	if transfer, done := s.useTransfer(request.GetId()); transfer != nil {
		defer done()
		if input = transfer.Input; input == nil {
			return nil, status.Error(codes.FailedPrecondition, "this id names a download: use a new one to write")
		}
	} else {
		p, err := s.process(request.GetId())
		if err != nil {
			return nil, err
		}
		input = p.Input
	}
	offset, err := input.Write(ctx, request)
	return &guestv1.WriteInputResponse{Offset: offset}, err
}
