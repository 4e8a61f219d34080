package guestproxy

import (
	"cmp"
	"context"
	"syscall"

	"al.essio.dev/pkg/shellescape"
	"google.golang.org/grpc"

	"github.com/coppice/coppice/internal/ids"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// StartProcess starts a command, and returns without waiting for it.
func (p *Proxy) StartProcess(ctx context.Context, call Call, req *coppicev1.StartProcessRequest) (*coppicev1.StartProcessResponse, error) {
	g := p.guestFor(call, req)
	if err := g.beforeStart(ctx, req.GetCommand(), req.GetUndo()); err != nil {
		return nil, err
	}
	reply, err := invoke(ctx, g, guestv1.WorkServiceClient.StartProcess,
		&guestv1.StartProcessRequest{Id: ids.Process.For(req.GetRequestId()), Command: req.GetCommand()})
	return &coppicev1.StartProcessResponse{Process: reply.GetProcess()}, err
}

// RunProcess starts a command, and streams its output until it exits.
func (p *Proxy) RunProcess(call Call, req *coppicev1.RunProcessRequest, stream grpc.ServerStreamingServer[coppicev1.RunProcessResponse]) error {
	ctx, g := stream.Context(), p.guestFor(call, req)
	if err := g.beforeStart(ctx, req.GetCommand(), req.GetUndo()); err != nil {
		return err
	}
	read := &guestv1.ReadOutputRequest{Id: ids.Process.For(req.GetRequestId()), Start: req.GetCommand()}
	return g.streamProcess(ctx, read, func(output *coppicev1.Output, waiting *coppicev1.SessionWait) error {
		return stream.Send(&coppicev1.RunProcessResponse{Output: output, Waiting: waiting})
	})
}

func (g *guest) beforeStart(ctx context.Context, command *coppicev1.Command, forceUndo bool) error {
	g.command = command
	return g.saveUndoPoint(ctx, shellescape.QuoteCommand(command.GetArgs()), forceUndo)
}

// AttachProcess streams a process's output from a cursor.
func (p *Proxy) AttachProcess(call Call, req *coppicev1.AttachProcessRequest, stream grpc.ServerStreamingServer[coppicev1.AttachProcessResponse]) error {
	ctx, g := stream.Context(), p.guestFor(call, req)
	g.epoch, g.passive = req.GetCursor().GetEpoch(), req.GetWait()
	readOnly, err := p.readOnlySession(ctx, call, req.GetSession())
	if err != nil {
		return err
	}
	read := &guestv1.ReadOutputRequest{Id: req.GetProcessId(), Cursor: req.GetCursor(), Observe: readOnly != nil}
	return g.streamProcess(ctx, read, func(output *coppicev1.Output, waiting *coppicev1.SessionWait) error {
		return stream.Send(&coppicev1.AttachProcessResponse{Output: output, Waiting: waiting})
	})
}

func (g *guest) streamProcess(ctx context.Context, read *guestv1.ReadOutputRequest, send func(*coppicev1.Output, *coppicev1.SessionWait) error) error {
	g.onWait = func(waiting *coppicev1.SessionWait) error {
		return send(&coppicev1.Output{Cursor: read.GetCursor()}, waiting)
	}
	started := false
	return g.readOutput(ctx, read, func(output *coppicev1.Output) error {
		// Every attempt begins by describing the process, but the caller gets that only once.
		if hideBuildEnv(output.GetProcess()) != nil && started {
			return nil
		}
		// From now on, waking the session would undo someone's pause or suspend.
		g.passive, started = true, true
		return send(output, nil)
	})
}

// GetProcess describes a process.
func (p *Proxy) GetProcess(ctx context.Context, call Call, req *coppicev1.GetProcessRequest) (*coppicev1.GetProcessResponse, error) {
	reply, err := invoke(ctx, p.guestFor(call, req), guestv1.WorkServiceClient.GetProcess, &guestv1.GetProcessRequest{Id: req.GetProcessId()})
	return &coppicev1.GetProcessResponse{Process: hideBuildEnv(reply.GetProcess())}, err
}

// ListProcesses returns a page of processes. The request must have a page size.
func (p *Proxy) ListProcesses(ctx context.Context, call Call, req *coppicev1.ListProcessesRequest) (*coppicev1.ListProcessesResponse, error) {
	reply, err := invoke(ctx, p.guestFor(call, req), guestv1.WorkServiceClient.ListProcesses,
		&guestv1.ListProcessesRequest{PageSize: req.GetPageSize(), PageToken: req.GetPageToken(), IncludeEnded: req.GetIncludeEnded()})
	for _, process := range reply.GetProcesses() {
		hideBuildEnv(process)
	}
	return &coppicev1.ListProcessesResponse{Processes: reply.GetProcesses(), NextPageToken: reply.GetNextPageToken()}, err
}

// WriteInput writes to a process's standard input.
func (p *Proxy) WriteInput(ctx context.Context, call Call, req *coppicev1.WriteInputRequest) (*coppicev1.WriteInputResponse, error) {
	g := p.guestFor(call, req)
	g.epoch = req.GetEpoch()
	reply, err := invoke(ctx, g, guestv1.WorkServiceClient.WriteInput,
		&guestv1.WriteInputRequest{Id: req.GetProcessId(), Offset: req.Offset, Data: req.GetData(), Close: req.GetClose(), CallId: ids.Call.New()})
	return &coppicev1.WriteInputResponse{Offset: reply.GetOffset()}, err
}

// SignalProcess sends a process a signal, by default SIGKILL.
func (p *Proxy) SignalProcess(ctx context.Context, call Call, req *coppicev1.SignalProcessRequest) (*coppicev1.SignalProcessResponse, error) {
	_, err := invoke(ctx, p.guestFor(call, req), guestv1.WorkServiceClient.SignalProcess,
		&guestv1.SignalProcessRequest{CallId: ids.Call.For(req.GetRequestId()), Id: req.GetProcessId(), Signal: cmp.Or(req.GetSignal(), uint32(syscall.SIGKILL))})
	return &coppicev1.SignalProcessResponse{}, err
}

// ResizeTerminal resizes a process's terminal.
func (p *Proxy) ResizeTerminal(ctx context.Context, call Call, req *coppicev1.ResizeTerminalRequest) (*coppicev1.ResizeTerminalResponse, error) {
	_, err := invoke(ctx, p.guestFor(call, req), guestv1.WorkServiceClient.ResizeTerminal,
		&guestv1.ResizeTerminalRequest{Id: req.GetProcessId(), Size: req.GetSize()})
	return &coppicev1.ResizeTerminalResponse{}, err
}

// Usage returns the memory and disk that a session's processes use. It does not wake the session.
func (p *Proxy) Usage(ctx context.Context, call Call, idOrName string) (*guestv1.GetUsageResponse, error) {
	g := p.guest(call, idOrName)
	g.passive = true
	return invoke(ctx, g, guestv1.WorkServiceClient.GetUsage, &guestv1.GetUsageRequest{})
}
