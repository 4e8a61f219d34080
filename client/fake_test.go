package client_test

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"strconv"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	testKey   = "key"
	testEpoch = 7
)

var errOutage = status.Error(codes.Unavailable, "the node is restarting")

// fake is a server that fails every third step, often after doing its work.
type fake struct {
	coppicev1.UnimplementedSessionServiceServer
	coppicev1.UnimplementedProcessServiceServer
	coppicev1.UnimplementedFileServiceServer
	coppicev1.UnimplementedEventServiceServer

	stdout, stderr []byte
	heldFrom       uint64 // the oldest byte of stdout that is still held
	inputErr       error
	inputClosed    chan struct{}

	mu         sync.Mutex
	steps      int
	requestIDs []string
	received   []byte // input, or an upload
	complete   bool
}

func (f *fake) listen(t *testing.T, addr string, options ...grpc.ServerOption) (*grpc.Server, string) {
	listener, err := net.Listen("tcp", addr)
	require.NoError(t, err)
	server := grpc.NewServer(options...)
	coppicev1.RegisterSessionServiceServer(server, f)
	coppicev1.RegisterProcessServiceServer(server, f)
	coppicev1.RegisterFileServiceServer(server, f)
	coppicev1.RegisterEventServiceServer(server, f)
	go server.Serve(listener) //nolint:errcheck // it ends with the test
	t.Cleanup(server.Stop)
	return server, listener.Addr().String()
}

func (f *fake) client(t *testing.T) *client.Client {
	_, addr := f.listen(t, "127.0.0.1:0")
	return connect(t, client.Config{Addr: addr, APIKey: testKey})
}

func connect(t *testing.T, config client.Config) *client.Client {
	c, err := client.New(config)
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	return c
}

func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size)}).Read(data)
	return data
}

func (f *fake) flake() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.steps++; f.steps%3 == 1 {
		return errOutage
	}
	return nil
}

func (f *fake) note(requestID string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.requestIDs = append(f.requestIDs, requestID)
}

func (f *fake) receive(offset uint64, data []byte, last bool) (completed bool, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	have := uint64(len(f.received))
	if offset > have {
		return false, status.Error(codes.OutOfRange, "a hole")
	}
	f.received = append(f.received, data[min(have-offset, uint64(len(data))):]...)
	completed = last && !f.complete
	f.complete = f.complete || last
	return completed, nil
}

func (f *fake) seen() (requestIDs []string, received []byte, complete bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.requestIDs, f.received, f.complete
}

func (f *fake) CreateSession(_ context.Context, r *coppicev1.CreateSessionRequest) (*coppicev1.CreateSessionResponse, error) {
	f.note(r.GetRequestId())
	if r.GetName() == "never" {
		return nil, errOutage
	}
	return &coppicev1.CreateSessionResponse{}, f.flake()
}

func (f *fake) GetSession(ctx context.Context, _ *coppicev1.GetSessionRequest) (*coppicev1.GetSessionResponse, error) {
	return &coppicev1.GetSessionResponse{Session: &coppicev1.Session{Name: metadata.ValueFromIncomingContext(ctx, "authorization")[0]}}, nil
}

func (f *fake) ListSessions(_ context.Context, r *coppicev1.ListSessionsRequest) (*coppicev1.ListSessionsResponse, error) {
	return map[string]*coppicev1.ListSessionsResponse{
		"":      {Sessions: []*coppicev1.Session{{Id: "a"}}, NextPageToken: "empty"},
		"empty": {NextPageToken: "last"},
		"last":  {Sessions: []*coppicev1.Session{{Id: "b", Labels: r.GetLabels()}}},
	}[r.GetPageToken()], f.flake()
}

func (f *fake) WatchEvents(r *coppicev1.WatchEventsRequest, stream coppicev1.EventService_WatchEventsServer) error {
	after, _ := strconv.Atoi(r.GetAfter())
	for n := after + 1; n <= 5; n++ {
		if err := f.flake(); err != nil {
			return err
		}
		if err := stream.Send(&coppicev1.WatchEventsResponse{Event: &coppicev1.Event{Cursor: strconv.Itoa(n)}}); err != nil {
			return err
		}
	}
	return nil
}

func (f *fake) RunProcess(r *coppicev1.RunProcessRequest, stream coppicev1.ProcessService_RunProcessServer) error {
	f.note(r.GetRequestId())
	if err := f.flake(); err != nil {
		return err
	}
	return f.output(stream.Context(), nil, func(o *coppicev1.Output) error { return stream.Send(&coppicev1.RunProcessResponse{Output: o}) })
}

func (f *fake) AttachProcess(r *coppicev1.AttachProcessRequest, stream coppicev1.ProcessService_AttachProcessServer) error {
	if r.GetCursor().GetEpoch() != testEpoch {
		return status.Error(codes.Aborted, "another epoch")
	}
	return f.output(stream.Context(), r.GetCursor(), func(o *coppicev1.Output) error { return stream.Send(&coppicev1.AttachProcessResponse{Output: o}) })
}

func (f *fake) output(ctx context.Context, from *coppicev1.Cursor, send func(*coppicev1.Output) error) error {
	stdout, stderr := from.GetStdoutOffset(), from.GetStderrOffset()
	chunk := func(all []byte, offset *uint64) []byte {
		data := all[*offset:min(*offset+1000, uint64(len(all)))]
		*offset += uint64(len(data))
		return data
	}
	for o := (&coppicev1.Output{Step: &coppicev1.Output_Process{Process: &coppicev1.Process{Id: "p"}}}); ; {
		o.Cursor = &coppicev1.Cursor{Epoch: testEpoch, StdoutOffset: stdout, StderrOffset: stderr}
		if err := send(o); err != nil || o.GetExit() != nil {
			return err
		}
		if err := f.flake(); err != nil {
			return err
		}
		switch o = new(coppicev1.Output); {
		case stdout < f.heldFrom:
			o.Step, stdout = &coppicev1.Output_Gap{Gap: &coppicev1.Gap{StdoutBytes: f.heldFrom - stdout}}, f.heldFrom
		case stderr < uint64(len(f.stderr)) && stderr < stdout:
			o.Step = &coppicev1.Output_Stderr{Stderr: chunk(f.stderr, &stderr)}
		case stdout < uint64(len(f.stdout)):
			o.Step = &coppicev1.Output_Stdout{Stdout: chunk(f.stdout, &stdout)}
		default:
			if f.inputClosed != nil {
				select {
				case <-f.inputClosed:
				case <-ctx.Done():
					return ctx.Err()
				}
			}
			o.Step = &coppicev1.Output_Exit{Exit: &coppicev1.Exit{Code: 3}}
		}
	}
}

func (f *fake) WriteInput(_ context.Context, r *coppicev1.WriteInputRequest) (*coppicev1.WriteInputResponse, error) {
	if f.inputErr != nil {
		close(f.inputClosed)
		return nil, f.inputErr
	}
	if r.Offset != nil && r.GetEpoch() != testEpoch {
		return nil, status.Error(codes.Aborted, "another epoch")
	}
	completed, err := f.receive(r.GetOffset(), r.GetData(), r.GetClose())
	if err != nil {
		return nil, err
	}
	if completed {
		close(f.inputClosed)
	}
	return &coppicev1.WriteInputResponse{}, f.flake()
}

func (f *fake) ReadFile(r *coppicev1.ReadFileRequest, stream coppicev1.FileService_ReadFileServer) error {
	f.note(r.GetRequestId())
	if r.GetOffset() > 0 && r.GetEpoch() != testEpoch {
		return status.Error(codes.Aborted, "another epoch")
	}
	_, file, _ := f.seen()
	for rest := file[r.GetOffset():]; len(rest) > 0; {
		if err := f.flake(); err != nil {
			return err
		}
		n := min(len(rest), 1<<20)
		if err := stream.Send(&coppicev1.ReadFileResponse{Data: rest[:n], Epoch: testEpoch}); err != nil {
			return err
		}
		rest = rest[n:]
	}
	return nil
}

func (f *fake) WriteFile(stream coppicev1.FileService_WriteFileServer) error {
	for first := true; ; first = false {
		r, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		switch header := r.GetHeader(); {
		case first != (header != nil):
			return status.Error(codes.InvalidArgument, "a misplaced header")
		case header.GetLocation().GetPath() == "forbidden":
			return status.Error(codes.PermissionDenied, "forbidden")
		case first && r.GetOffset() > 0 && header.GetEpoch() != testEpoch:
			return status.Error(codes.Aborted, "another epoch")
		case first:
			f.note(header.GetRequestId())
		}
		if _, err := f.receive(r.GetOffset(), r.GetData(), r.GetLast()); err != nil {
			return err
		}
		if err := f.flake(); err != nil {
			return err
		}
		if err := stream.Send(&coppicev1.WriteFileResponse{Offset: r.GetOffset() + uint64(len(r.GetData())), Epoch: testEpoch}); err != nil {
			return err
		}
	}
}
