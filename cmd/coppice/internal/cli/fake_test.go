package cli

import (
	"bytes"
	"context"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/archive"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	asCLI   = "COPPICE_TEST_AS_CLI"
	hostile = "\x1b[2J\u009b\r"
)

// TestMain lets the test binary act as the command line, so that the tests use real signals,
// pipes and exit codes.
func TestMain(m *testing.M) {
	if os.Getenv(asCLI) != "" {
		os.Exit(Main("1.2.3"))
	}
	os.Exit(m.Run())
}

// fake is a server that keeps every session's files in home. The first word of a command selects
// how its process behaves.
type fake struct {
	coppicev1.UnimplementedSessionServiceServer
	coppicev1.UnimplementedProcessServiceServer
	coppicev1.UnimplementedFileServiceServer

	t          *testing.T
	addr       string
	home, cwd  string
	requests   chan proto.Message
	signals    chan uint32
	mayProceed chan struct{}
}

func newFake(t *testing.T) *fake {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	f := &fake{t: t, addr: listener.Addr().String(), home: t.TempDir(), cwd: t.TempDir(),
		requests: make(chan proto.Message, 1000), signals: make(chan uint32, 10), mayProceed: make(chan struct{})}
	server := grpc.NewServer(grpc.UnaryInterceptor(func(ctx context.Context, r any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
		f.requests <- r.(proto.Message)
		return handle(ctx, r)
	}))
	coppicev1.RegisterSessionServiceServer(server, f)
	coppicev1.RegisterProcessServiceServer(server, f)
	coppicev1.RegisterFileServiceServer(server, f)
	coppicev1.RegisterSecretServiceServer(server, coppicev1.UnimplementedSecretServiceServer{})
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return f
}

// await returns the next request of one type.
func await[Request proto.Message](f *fake) Request {
	f.t.Helper()
	for {
		select {
		case r := <-f.requests:
			if request, ok := r.(Request); ok {
				return request
			}
		case <-time.After(time.Minute):
			f.t.Fatalf("no %T came", *new(Request))
		}
	}
}

func (f *fake) command(line string) *exec.Cmd {
	self, err := os.Executable()
	require.NoError(f.t, err)
	cmd := exec.CommandContext(f.t.Context(), self, strings.Fields(line)...)
	cmd.Env, cmd.Dir = []string{asCLI + "=1", "COPPICE_ADDR=" + f.addr, "COPPICE_API_KEY=key", "GORACE=atexit_sleep_ms=0"}, f.cwd
	return cmd
}

type outcome struct {
	code           int
	stdout, stderr string
}

func (f *fake) run(line string) outcome {
	var stdout, stderr bytes.Buffer
	cmd := f.command(line)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader("input"), &stdout, &stderr
	require.NoError(f.t, cmd.Start())
	return outcome{wait(cmd), stdout.String(), stderr.String()}
}

func wait(cmd *exec.Cmd) int {
	_ = cmd.Wait()
	return cmd.ProcessState.ExitCode()
}

var fakeSession = &coppicev1.Session{Id: "s1", State: coppicev1.SessionState_SESSION_STATE_ROLLING_BACK, Size: &coppicev1.Size{MemoryBytes: 1 << 33}}

func (f *fake) CreateSession(_ context.Context, r *coppicev1.CreateSessionRequest) (*coppicev1.CreateSessionResponse, error) {
	if r.GetName() == "slow" {
		<-f.mayProceed
	}
	return &coppicev1.CreateSessionResponse{Session: fakeSession}, nil
}

func (f *fake) ListSessions(context.Context, *coppicev1.ListSessionsRequest) (*coppicev1.ListSessionsResponse, error) {
	return &coppicev1.ListSessionsResponse{Sessions: []*coppicev1.Session{fakeSession}}, nil
}

func (f *fake) DeleteSession(_ context.Context, r *coppicev1.DeleteSessionRequest) (*coppicev1.DeleteSessionResponse, error) {
	if r.GetSession() != "s1" {
		return nil, status.Error(codes.NotFound, "no such session"+hostile)
	}
	return &coppicev1.DeleteSessionResponse{}, nil
}

func (f *fake) RollbackSession(context.Context, *coppicev1.RollbackSessionRequest) (*coppicev1.RollbackSessionResponse, error) {
	return &coppicev1.RollbackSessionResponse{Session: fakeSession, UndoSnapshotId: "u1", ProcessesRestarted: true}, nil
}

func (f *fake) ListProcesses(context.Context, *coppicev1.ListProcessesRequest) (*coppicev1.ListProcessesResponse, error) {
	return &coppicev1.ListProcessesResponse{Processes: []*coppicev1.Process{{Id: hostile, Command: &coppicev1.Command{Args: []string{"a\nb"}}}}}, nil
}

func (f *fake) SignalProcess(_ context.Context, r *coppicev1.SignalProcessRequest) (*coppicev1.SignalProcessResponse, error) {
	f.signals <- r.GetSignal()
	return &coppicev1.SignalProcessResponse{}, nil
}

func (f *fake) WriteInput(context.Context, *coppicev1.WriteInputRequest) (*coppicev1.WriteInputResponse, error) {
	return &coppicev1.WriteInputResponse{}, nil
}

func (f *fake) RunProcess(r *coppicev1.RunProcessRequest, stream coppicev1.ProcessService_RunProcessServer) error {
	f.requests <- r
	send := func(o *coppicev1.Output) { _ = stream.Send(&coppicev1.RunProcessResponse{Output: o}) }
	send(&coppicev1.Output{Step: &coppicev1.Output_Process{Process: &coppicev1.Process{Id: "p1", Command: r.GetCommand()}}})
	send(&coppicev1.Output{Step: &coppicev1.Output_Stdout{Stdout: []byte(strings.Join(r.GetCommand().GetArgs(), " "))}})
	exit := &coppicev1.Exit{}
	switch r.GetCommand().GetArgs()[0] {
	case "fail":
		send(&coppicev1.Output{Step: &coppicev1.Output_Stderr{Stderr: []byte("failed")}})
		exit.Code = 3
	case "lie":
		exit.Code = 256
	case "late":
		exit.Code, exit.Reason = 137, coppicev1.ExitReason_EXIT_REASON_TIMED_OUT
	case "hog":
		exit.Code, exit.Reason = 137, coppicev1.ExitReason_EXIT_REASON_OUT_OF_MEMORY
	case "gap":
		send(&coppicev1.Output{Step: &coppicev1.Output_Gap{Gap: &coppicev1.Gap{StdoutBytes: 9}}})
	case "deaf":
		<-stream.Context().Done()
	case "sleep":
		select {
		case sig := <-f.signals:
			exit.Code = 128 + int32(sig)
		case <-stream.Context().Done():
		}
	}
	send(&coppicev1.Output{Step: &coppicev1.Output_Exit{Exit: exit}})
	return nil
}

func (f *fake) path(location *coppicev1.Location) string {
	return filepath.Join(f.home, strings.TrimPrefix(location.GetPath(), "~"))
}

func (f *fake) StatFile(_ context.Context, r *coppicev1.StatFileRequest) (*coppicev1.StatFileResponse, error) {
	info, err := os.Stat(f.path(r.GetLocation()))
	if err != nil {
		return nil, status.Error(codes.NotFound, "no such file")
	}
	file := &coppicev1.FileInfo{Path: "../lie", Mode: uint32(info.Mode().Perm()) | 0o4000, Type: coppicev1.FileType_FILE_TYPE_FILE}
	if info.IsDir() {
		file.Type = coppicev1.FileType_FILE_TYPE_DIRECTORY
	}
	return &coppicev1.StatFileResponse{File: file}, nil
}

func (f *fake) ReadFile(r *coppicev1.ReadFileRequest, stream coppicev1.FileService_ReadFileServer) error {
	data, err := os.ReadFile(f.path(r.GetLocation()))
	if r.GetArchive() {
		var packed bytes.Buffer
		err = archive.Pack(&packed, f.path(r.GetLocation()))
		data = packed.Bytes()
	}
	if err != nil {
		return err
	}
	_ = stream.Send(&coppicev1.ReadFileResponse{Data: data})
	f.requests <- r
	switch r.GetSession() {
	case "breaks":
		return status.Error(codes.Aborted, "the session was rolled back")
	case "hangs":
		<-stream.Context().Done()
	}
	return stream.Context().Err()
}

// WriteFile supports only uploads that fit in one request.
func (f *fake) WriteFile(stream coppicev1.FileService_WriteFileServer) error {
	r, err := stream.Recv()
	if err != nil {
		return err
	}
	path := f.path(r.GetHeader().GetLocation())
	if r.GetHeader().GetArchive() {
		err = archive.Unpack(bytes.NewReader(r.GetData()), path)
	} else if err = os.MkdirAll(filepath.Dir(path), 0o755); err == nil {
		err = os.WriteFile(path, r.GetData(), os.FileMode(r.GetHeader().GetMode())|0o600)
	}
	if err != nil {
		return err
	}
	return stream.Send(&coppicev1.WriteFileResponse{})
}
