package api

import (
	"cmp"
	"context"
	"syscall"

	"al.essio.dev/pkg/shellescape"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/ids"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

type processes struct {
	coppicev1.UnimplementedProcessServiceServer
	*Backend
}

func (p processes) StartProcess(ctx context.Context, req *coppicev1.StartProcessRequest) (*coppicev1.StartProcessResponse, error) {
	if err := p.beforeStart(ctx, req); err != nil {
		return nil, err
	}
	g := p.guest(req.GetSession(), 0)
	g.command = req.GetCommand()
	reply, err := ask(ctx, g, guestv1.WorkServiceClient.StartProcess,
		&guestv1.StartProcessRequest{Id: ids.Process.For(req.GetRequestId()), Command: req.GetCommand()})
	return &coppicev1.StartProcessResponse{Process: reply.GetProcess()}, err
}

func (p processes) RunProcess(req *coppicev1.RunProcessRequest, stream grpc.ServerStreamingServer[coppicev1.RunProcessResponse]) error {
	if err := p.beforeStart(stream.Context(), req); err != nil {
		return err
	}
	read := &guestv1.ReadOutputRequest{Id: ids.Process.For(req.GetRequestId()), Start: req.GetCommand()}
	return p.follow(stream.Context(), req.GetSession(), false, read, func(output *coppicev1.Output, waiting *coppicev1.SessionWait) error {
		return stream.Send(&coppicev1.RunProcessResponse{Output: output, Waiting: waiting})
	})
}

// commandRequest is a request that starts a command.
type commandRequest interface {
	GetRequestId() string
	GetSession() string
	GetCommand() *coppicev1.Command
	GetUndo() bool
}

func (p processes) beforeStart(ctx context.Context, req commandRequest) error {
	line := shellescape.QuoteCommand(req.GetCommand().GetArgs())
	return p.beforeCommand(ctx, req.GetSession(), req.GetRequestId(), line, req.GetUndo())
}

func (p processes) AttachProcess(req *coppicev1.AttachProcessRequest, stream grpc.ServerStreamingServer[coppicev1.AttachProcessResponse]) error {
	readOnly, err := p.readOnlySession(stream.Context(), req.GetSession())
	if err != nil {
		return err
	}
	read := &guestv1.ReadOutputRequest{Id: req.GetProcessId(), Cursor: req.GetCursor(), Observe: readOnly != nil}
	return p.follow(stream.Context(), req.GetSession(), req.GetWait(), read, func(output *coppicev1.Output, waiting *coppicev1.SessionWait) error {
		return stream.Send(&coppicev1.AttachProcessResponse{Output: output, Waiting: waiting})
	})
}

func (p processes) follow(ctx context.Context, session string, wait bool, read *guestv1.ReadOutputRequest, send func(*coppicev1.Output, *coppicev1.SessionWait) error) error {
	g := p.guest(session, read.GetCursor().GetEpoch())
	g.command, g.passive = read.GetStart(), wait
	ctx = withWaitNotices(ctx, func(waiting *coppicev1.SessionWait) error {
		return send(&coppicev1.Output{Cursor: read.GetCursor()}, waiting)
	})
	begun := false
	return g.read(ctx, read, func(output *coppicev1.Output) error {
		// Each read of the guest begins with the process, which the caller gets once.
		if hideBuildEnv(output.GetProcess()) != nil && begun {
			return nil
		}
		// From here on, waking the session would undo somebody's pause or suspend.
		g.passive, begun = true, true
		return send(output, nil)
	})
}

func (p processes) GetProcess(ctx context.Context, req *coppicev1.GetProcessRequest) (*coppicev1.GetProcessResponse, error) {
	reply, err := ask(ctx, p.guest(req.GetSession(), 0), guestv1.WorkServiceClient.GetProcess, &guestv1.GetProcessRequest{Id: req.GetProcessId()})
	return &coppicev1.GetProcessResponse{Process: hideBuildEnv(reply.GetProcess())}, err
}

func (p processes) ListProcesses(ctx context.Context, req *coppicev1.ListProcessesRequest) (*coppicev1.ListProcessesResponse, error) {
	reply, err := ask(ctx, p.guest(req.GetSession(), 0), guestv1.WorkServiceClient.ListProcesses,
		&guestv1.ListProcessesRequest{PageSize: uint32(pageSize(req)), PageToken: req.GetPageToken(), IncludeEnded: req.GetIncludeEnded()})
	for _, process := range reply.GetProcesses() {
		hideBuildEnv(process)
	}
	return &coppicev1.ListProcessesResponse{Processes: reply.GetProcesses(), NextPageToken: reply.GetNextPageToken()}, err
}

func (p processes) WriteInput(ctx context.Context, req *coppicev1.WriteInputRequest) (*coppicev1.WriteInputResponse, error) {
	reply, err := ask(ctx, p.guest(req.GetSession(), req.GetEpoch()), guestv1.WorkServiceClient.WriteInput,
		&guestv1.WriteInputRequest{Id: req.GetProcessId(), Offset: req.Offset, Data: req.GetData(), Close: req.GetClose(), CallId: ids.Call.New()})
	return &coppicev1.WriteInputResponse{Offset: reply.GetOffset()}, err
}

func (p processes) SignalProcess(ctx context.Context, req *coppicev1.SignalProcessRequest) (*coppicev1.SignalProcessResponse, error) {
	// The edge hangs up the console's shells whose own key has ended.
	if caller(ctx).GetRole() == coppicev1.Role_ROLE_PLATFORM && req.GetSignal() != uint32(syscall.SIGHUP) {
		return nil, status.Error(codes.PermissionDenied, "the platform's key may send only SIGHUP")
	}
	_, err := ask(ctx, p.guest(req.GetSession(), 0), guestv1.WorkServiceClient.SignalProcess,
		&guestv1.SignalProcessRequest{CallId: ids.Call.For(req.GetRequestId()), Id: req.GetProcessId(), Signal: cmp.Or(req.GetSignal(), uint32(syscall.SIGKILL))})
	return &coppicev1.SignalProcessResponse{}, err
}

func (p processes) ResizeTerminal(ctx context.Context, req *coppicev1.ResizeTerminalRequest) (*coppicev1.ResizeTerminalResponse, error) {
	_, err := ask(ctx, p.guest(req.GetSession(), 0), guestv1.WorkServiceClient.ResizeTerminal,
		&guestv1.ResizeTerminalRequest{Id: req.GetProcessId(), Size: req.GetSize()})
	return &coppicev1.ResizeTerminalResponse{}, err
}
