package e2e

import (
	"context"
	"net"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/coppice/coppice/client"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// invalidDaemon is a mock guest daemon whose answers are too large or do not add up.
type invalidDaemon struct {
	guestv1.UnimplementedWorkServiceServer
}

func (invalidDaemon) StatFile(context.Context, *guestv1.StatFileRequest) (*guestv1.StatFileResponse, error) {
	return &guestv1.StatFileResponse{File: &v1.FileInfo{Path: strings.Repeat("x", 16*units.MiB)}}, nil
}

func (invalidDaemon) ReadOutput(_ *guestv1.ReadOutputRequest, stream guestv1.WorkService_ReadOutputServer) error {
	return stream.Send(&guestv1.ReadOutputResponse{Output: &v1.Output{
		Cursor: &v1.Cursor{StdoutOffset: 1000}, Step: &v1.Output_Stdout{Stdout: []byte("short")},
	}})
}

// singleConnListener poses as a listener that has one connection.
type singleConnListener struct {
	net.Conn
	waiting chan net.Conn
}

func (d singleConnListener) Accept() (net.Conn, error) {
	if conn, ok := <-d.waiting; ok {
		return conn, nil
	}
	return nil, net.ErrClosed
}

func (d singleConnListener) Addr() net.Addr { return d.LocalAddr() }

func (d singleConnListener) Close() error {
	close(d.waiting)
	return nil
}

// signalSandbox signals the host's processes of a sandbox.
func signalSandbox(pids []int, signal syscall.Signal) {
	for _, pid := range pids {
		_ = syscall.Kill(pid, signal) // Some may have ended since they were listed.
	}
}

func TestPromise11ADaemonsAnswersAreValidated(t *testing.T) {
	r := shared(t)
	s, neighbour := r.create(), r.create()
	sandbox := s.awaitSandboxes(1)[0]
	// The real daemon is stopped, or it would dial again and replace the mock.
	signalSandbox(sandbox.PIDs, syscall.SIGSTOP)
	conn, err := net.Dial("unix", filepath.Join(r.Config.Node.RunDir, sandbox.ID, "channel", "guest.sock"))
	require.NoError(t, err)
	listener := singleConnListener{conn, make(chan net.Conn, 1)}
	listener.waiting <- conn
	mock := grpc.NewServer()
	guestv1.RegisterWorkServiceServer(mock, invalidDaemon{})
	go func() { _ = mock.Serve(listener) }()
	defer mock.Stop()

	refused(t, errorOf(r.Files.StatFile(r.ctx, &v1.StatFileRequest{Session: s.id, Location: &v1.Location{Path: "/"}})), codes.ResourceExhausted, "larger")
	var output strings.Builder
	refused(t, errorOf(r.Run(r.ctx, s.id, bash("true"), client.Streams{Stdout: &output})), codes.DataLoss, "daemon")
	assert.Empty(t, output.String())

	mock.Stop()
	assert.Equal(t, "unharmed", neighbour.sh("echo unharmed"))
	s.remove()
}
