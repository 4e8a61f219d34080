package envd

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"syscall"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/ids"
	envdv1 "github.com/coppice/coppice/proto/coppice/envd/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	inputChunk = 1 << 20
	// pauseLimit is how long a command's stream waits for a paused sandbox. After that it fails,
	// which is the only way to tell an SDK about the pause.
	pauseLimit = time.Minute
)

type outputSender = sender[envdv1.OutputResponse]

func sizeOf(terminal *envdv1.Terminal) *coppicev1.TerminalSize {
	if terminal == nil {
		return nil
	}
	return &coppicev1.TerminalSize{Columns: terminal.GetSize().GetCols(), Rows: terminal.GetSize().GetRows()}
}

// start runs a command. The command is killed at the call's deadline, but not when the caller
// disconnects.
func (s *Server) start(ctx context.Context, c call, request *envdv1.StartRequest, out *outputSender) error {
	wanted := request.GetProcess()
	command := &coppicev1.Command{
		Args: append([]string{wanted.GetCmd()}, wanted.GetArgs()...), User: c.user, Cwd: c.resolve(wanted.GetCwd()), Env: c.E2BEnv(),
		Stdin: request.Stdin == nil || request.GetStdin(), Terminal: sizeOf(request.GetPty()),
	}
	maps.Copy(command.Env, wanted.GetEnvs())
	if command.GetCwd() == "" && c.user != "" && c.directory() == "~" {
		command.Cwd = "~"
	}
	if deadline, ok := ctx.Deadline(); ok {
		// The caller should see the deadline expire, not the kill.
		command.Timeout = durationpb.New(time.Until(deadline) + 250*time.Millisecond)
	}
	return relay(out, func(streams client.Streams) (client.Result, error) {
		defer s.flushStreamed(ctx, c)
		return s.api.Run(client.WithSleepLimit(ctx, pauseLimit), c.GetId(), command, streams)
	})
}

// attach streams a command's output from its current position.
func (s *Server) attach(ctx context.Context, c call, request *envdv1.ProcessRequest, out *outputSender) error {
	process, err := s.find(ctx, c, request.GetProcess())
	if err != nil {
		return err
	}
	from := &coppicev1.Cursor{StdoutOffset: process.GetStdoutOffset(), StderrOffset: process.GetStderrOffset()}
	return relay(out, func(streams client.Streams) (client.Result, error) {
		return s.api.Attach(client.WithSleepLimit(ctx, pauseLimit), c.GetId(), process.GetId(), from, streams)
	})
}

type writerFunc func([]byte) error

func (f writerFunc) Write(p []byte) (int, error) { return len(p), f(p) }

func relay(out *outputSender, follow func(client.Streams) (client.Result, error)) error {
	keepalive, onTerminal := &envdv1.OutputResponse{Event: &envdv1.Step{Keepalive: &envdv1.Empty{}}}, false
	send := func(step *envdv1.Step) error { return out.send(&envdv1.OutputResponse{Event: step}, keepalive) }
	result, err := follow(client.Streams{
		OnProcess: func(process *coppicev1.Process) {
			onTerminal = process.GetCommand().GetTerminal() != nil
			_ = send(&envdv1.Step{Start: &envdv1.Selector{Pid: process.GetPid()}}) // If this fails, so will the next send.
		},
		Stdout: writerFunc(func(data []byte) error {
			if onTerminal {
				return send(&envdv1.Step{Data: &envdv1.Output{Pty: data}})
			}
			return send(&envdv1.Step{Data: &envdv1.Output{Stdout: data}})
		}),
		Stderr: writerFunc(func(data []byte) error { return send(&envdv1.Step{Data: &envdv1.Output{Stderr: data}}) }),
	})
	if err != nil {
		return err
	}
	end := &envdv1.End{ExitCode: result.Exit.GetCode(), Exited: true, Status: fmt.Sprint("exit status ", result.Exit.GetCode())}
	if signal := result.Exit.GetSignal(); signal != 0 {
		end = &envdv1.End{ExitCode: -1, Status: "signal: " + syscall.Signal(signal).String()}
	}
	if result.Exit.GetReason() == coppicev1.ExitReason_EXIT_REASON_OUT_OF_MEMORY {
		end.Status += ": the sandbox ran out of memory"
	}
	if end.GetExitCode() != 0 {
		end.Error = &end.Status
	}
	return send(&envdv1.Step{End: end})
}

// running lists the running commands, except the template's start command, which no SDK started.
func (s *Server) running(ctx context.Context, c call) (all []*coppicev1.Process, _ error) {
	total := counter{limit: listingLimit}
	for process, err := range s.api.ListProcesses(ctx, &coppicev1.ListProcessesRequest{Session: c.GetId()}) {
		if err != nil {
			return nil, err
		}
		if !total.add(process, len(process.GetCommand().GetArgs())+len(process.GetCommand().GetEnv())) {
			return nil, status.Errorf(codes.ResourceExhausted, "the sandbox's list of commands has over %s", listingLimit)
		}
		if process.GetId() != ids.StartProcess && process.GetExit() == nil {
			all = append(all, process)
		}
	}
	return all, nil
}

func (s *Server) find(ctx context.Context, c call, selector *envdv1.Selector) (*coppicev1.Process, error) {
	all, err := s.running(ctx, c)
	if i := slices.IndexFunc(all, func(p *coppicev1.Process) bool { return p.GetPid() == selector.GetPid() }); i >= 0 {
		return all[i], nil
	} else if err == nil {
		err = status.Errorf(codes.NotFound, "process with pid %d not found", selector.GetPid())
	}
	return nil, err
}

func (s *Server) list(ctx context.Context, c call, _ *envdv1.Empty) (*envdv1.ListResponse, error) {
	all, err := s.running(ctx, c)
	response, own := &envdv1.ListResponse{}, c.E2BEnv()
	for _, process := range all {
		command := process.GetCommand()
		maps.DeleteFunc(command.GetEnv(), func(name, _ string) bool { return own[name] != "" })
		if args := command.GetArgs(); len(args) > 0 {
			config := &envdv1.Command{Cmd: args[0], Args: args[1:], Envs: command.GetEnv(), Cwd: &command.Cwd}
			response.Processes = append(response.Processes, &envdv1.Process{Pid: process.GetPid(), Config: config})
		}
	}
	return response, err
}

func (s *Server) resize(ctx context.Context, c call, request *envdv1.UpdateRequest) (*envdv1.Empty, error) {
	process, err := s.find(ctx, c, request.GetProcess())
	if err == nil && request.GetPty() != nil {
		_, err = s.api.Processes.ResizeTerminal(ctx, &coppicev1.ResizeTerminalRequest{Session: c.GetId(), ProcessId: process.GetId(), Size: sizeOf(request.GetPty())})
	}
	return &envdv1.Empty{}, err
}

func (s *Server) signal(ctx context.Context, c call, request *envdv1.SignalRequest) (*envdv1.Empty, error) {
	if request.GetSignal() <= 0 {
		return nil, status.Error(codes.InvalidArgument, "name the signal")
	}
	process, err := s.find(ctx, c, request.GetProcess())
	if err == nil {
		_, err = s.api.Processes.SignalProcess(ctx, &coppicev1.SignalProcessRequest{Session: c.GetId(), ProcessId: process.GetId(), Signal: uint32(request.GetSignal())})
	}
	return &envdv1.Empty{}, err
}

func (s *Server) write(ctx context.Context, c call, process *coppicev1.Process, input *envdv1.Input) error {
	for chunk := range slices.Chunk(slices.Concat(input.GetStdin(), input.GetPty()), inputChunk) {
		if _, err := s.api.Processes.WriteInput(ctx, &coppicev1.WriteInputRequest{Session: c.GetId(), ProcessId: process.GetId(), Data: chunk}); err != nil {
			return err
		}
	}
	return nil
}

func (s *Server) sendInput(ctx context.Context, c call, request *envdv1.InputRequest) (*envdv1.Empty, error) {
	process, err := s.find(ctx, c, request.GetProcess())
	if err == nil {
		err = s.write(ctx, c, process, request.GetInput())
	}
	return &envdv1.Empty{}, err
}

func (s *Server) closeInput(ctx context.Context, c call, request *envdv1.ProcessRequest) (*envdv1.Empty, error) {
	process, err := s.find(ctx, c, request.GetProcess())
	if err == nil {
		_, err = s.api.Processes.WriteInput(ctx, &coppicev1.WriteInputRequest{Session: c.GetId(), ProcessId: process.GetId(), Close: true})
	}
	return &envdv1.Empty{}, err
}

func (s *Server) streamInput(ctx context.Context, in *connect.ClientStream[envdv1.StreamInputRequest]) (*connect.Response[envdv1.Empty], error) {
	var process *coppicev1.Process
	for c := callOf(ctx); in.Receive(); {
		var err error
		switch message := in.Msg(); {
		case message.GetStart() != nil:
			process, err = s.find(ctx, c, message.GetStart().GetProcess())
		case process == nil:
			err = status.Error(codes.InvalidArgument, "the first message must name the process")
		default:
			err = s.write(ctx, c, process, message.GetData().GetInput())
		}
		if err != nil {
			return nil, toConnect(ctx, err)
		}
	}
	return connect.NewResponse(&envdv1.Empty{}), in.Err()
}
