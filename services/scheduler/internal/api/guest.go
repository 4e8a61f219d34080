package api

import (
	"context"
	"errors"
	"io"
	"syscall"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/guestproxy"
)

// This file has the services that guestproxy implements: processes, files and ports.

func guestCall(ctx context.Context) guestproxy.Call {
	return guestproxy.Call{Caller: caller(ctx), Session: requestedSession(ctx)}
}

type processService struct {
	coppicev1.UnimplementedProcessServiceServer
	*Backend
}

func (s processService) StartProcess(ctx context.Context, req *coppicev1.StartProcessRequest) (*coppicev1.StartProcessResponse, error) {
	return s.guests.StartProcess(ctx, guestCall(ctx), req)
}

func (s processService) RunProcess(req *coppicev1.RunProcessRequest, stream grpc.ServerStreamingServer[coppicev1.RunProcessResponse]) error {
	return s.guests.RunProcess(guestCall(stream.Context()), req, stream)
}

func (s processService) AttachProcess(req *coppicev1.AttachProcessRequest, stream grpc.ServerStreamingServer[coppicev1.AttachProcessResponse]) error {
	return s.guests.AttachProcess(guestCall(stream.Context()), req, stream)
}

func (s processService) GetProcess(ctx context.Context, req *coppicev1.GetProcessRequest) (*coppicev1.GetProcessResponse, error) {
	return s.guests.GetProcess(ctx, guestCall(ctx), req)
}

func (s processService) ListProcesses(ctx context.Context, req *coppicev1.ListProcessesRequest) (*coppicev1.ListProcessesResponse, error) {
	req.PageSize = uint32(pageSize(req))
	return s.guests.ListProcesses(ctx, guestCall(ctx), req)
}

func (s processService) WriteInput(ctx context.Context, req *coppicev1.WriteInputRequest) (*coppicev1.WriteInputResponse, error) {
	return s.guests.WriteInput(ctx, guestCall(ctx), req)
}

func (s processService) SignalProcess(ctx context.Context, req *coppicev1.SignalProcessRequest) (*coppicev1.SignalProcessResponse, error) {
	// The edge uses the platform key to hang up console shells whose own key is no longer valid.
	if caller(ctx).GetRole() == coppicev1.Role_ROLE_PLATFORM && req.GetSignal() != uint32(syscall.SIGHUP) {
		return nil, status.Error(codes.PermissionDenied, "the platform key may send only SIGHUP")
	}
	return s.guests.SignalProcess(ctx, guestCall(ctx), req)
}

func (s processService) ResizeTerminal(ctx context.Context, req *coppicev1.ResizeTerminalRequest) (*coppicev1.ResizeTerminalResponse, error) {
	return s.guests.ResizeTerminal(ctx, guestCall(ctx), req)
}

type fileService struct {
	coppicev1.UnimplementedFileServiceServer
	*Backend
}

func (s fileService) StatFile(ctx context.Context, req *coppicev1.StatFileRequest) (*coppicev1.StatFileResponse, error) {
	return s.guests.StatFile(ctx, guestCall(ctx), req)
}

func (s fileService) ListDirectory(ctx context.Context, req *coppicev1.ListDirectoryRequest) (*coppicev1.ListDirectoryResponse, error) {
	req.PageSize = uint32(pageSize(req))
	return s.guests.ListDirectory(ctx, guestCall(ctx), req)
}

func (s fileService) MakeDirectory(ctx context.Context, req *coppicev1.MakeDirectoryRequest) (*coppicev1.MakeDirectoryResponse, error) {
	return s.guests.MakeDirectory(ctx, guestCall(ctx), req)
}

func (s fileService) MoveFile(ctx context.Context, req *coppicev1.MoveFileRequest) (*coppicev1.MoveFileResponse, error) {
	return s.guests.MoveFile(ctx, guestCall(ctx), req)
}

func (s fileService) RemoveFile(ctx context.Context, req *coppicev1.RemoveFileRequest) (*coppicev1.RemoveFileResponse, error) {
	return s.guests.RemoveFile(ctx, guestCall(ctx), req)
}

func (s fileService) ReadFile(req *coppicev1.ReadFileRequest, stream grpc.ServerStreamingServer[coppicev1.ReadFileResponse]) error {
	return s.guests.ReadFile(guestCall(stream.Context()), req, stream)
}

func (s fileService) WatchDirectory(req *coppicev1.WatchDirectoryRequest, stream grpc.ServerStreamingServer[coppicev1.WatchDirectoryResponse]) error {
	return s.guests.WatchDirectory(guestCall(stream.Context()), req, stream)
}

func (s fileService) FlushWatch(ctx context.Context, req *coppicev1.FlushWatchRequest) (*coppicev1.FlushWatchResponse, error) {
	if _, err := requireSession(ctx, req.GetSession()); err != nil {
		return nil, err
	}
	return s.guests.FlushWatch(ctx, guestCall(ctx), req)
}

func (s fileService) DiffFiles(req *coppicev1.DiffFilesRequest, stream grpc.ServerStreamingServer[coppicev1.DiffFilesResponse]) error {
	return s.guests.DiffFiles(guestCall(stream.Context()), req, stream)
}

func (s fileService) WriteFile(stream grpc.BidiStreamingServer[coppicev1.WriteFileRequest, coppicev1.WriteFileResponse]) error {
	first, err := stream.Recv()
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if first.GetHeader() == nil {
		return status.Error(codes.InvalidArgument, "the first request of the stream needs a header")
	}
	return s.guests.WriteFile(guestCall(stream.Context()), first, stream)
}

func (s fileService) WriteFiles(ctx context.Context, req *coppicev1.WriteFilesRequest) (*coppicev1.WriteFilesResponse, error) {
	return s.guests.WriteFiles(ctx, guestCall(ctx), req)
}

func (s fileService) CloseTransfer(ctx context.Context, req *coppicev1.CloseTransferRequest) (*coppicev1.CloseTransferResponse, error) {
	if _, err := requireSession(ctx, req.GetSession()); err != nil {
		return nil, err
	}
	return &coppicev1.CloseTransferResponse{}, s.guests.CloseTransfer(ctx, guestCall(ctx), req)
}

type portService struct {
	coppicev1.UnimplementedPortServiceServer
	*Backend
}

func (s portService) OpenConnection(ctx context.Context, req *coppicev1.OpenConnectionRequest) (*coppicev1.OpenConnectionResponse, error) {
	return s.guests.OpenConnection(ctx, guestCall(ctx), req)
}

func (s portService) ReadConnection(req *coppicev1.ReadConnectionRequest, stream grpc.ServerStreamingServer[coppicev1.ReadConnectionResponse]) error {
	return s.guests.ReadConnection(guestCall(stream.Context()), req, stream)
}

func (s portService) WriteConnection(ctx context.Context, req *coppicev1.WriteConnectionRequest) (*coppicev1.WriteConnectionResponse, error) {
	return s.guests.WriteConnection(ctx, guestCall(ctx), req)
}

func (s portService) CloseConnection(ctx context.Context, req *coppicev1.CloseConnectionRequest) (*coppicev1.CloseConnectionResponse, error) {
	s.guests.CloseConnection(ctx, guestCall(ctx), req)
	return &coppicev1.CloseConnectionResponse{}, nil
}
