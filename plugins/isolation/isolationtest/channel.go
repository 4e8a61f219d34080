package isolationtest

import (
	"context"
	"crypto/rand"
	"net"
	"os"
	"strings"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// channel calls the guest daemon on the connections that the daemon makes.
type channel struct {
	listener net.Listener
	conn     *grpc.ClientConn
}

func (c *channel) close() {
	_ = c.listener.Close()
	_ = c.conn.Close()
}

func (s *sandbox) listen() {
	listener, err := net.Listen("unix", s.request.GetChannelPath())
	require.NoError(s.t, err)
	require.NoError(s.t, os.Chmod(s.request.GetChannelPath(), 0o666))
	arrivals := make(chan net.Conn, 1)
	go keepNewest(listener, arrivals)
	const pause = 5 * time.Millisecond
	conn, err := grpc.NewClient("passthrough:///guest",
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
			if conn, listening := <-arrivals; listening {
				return conn, nil
			}
			return nil, net.ErrClosed
		}),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: pause, Multiplier: 1, MaxDelay: pause},
			MinConnectTimeout: s.scaled(caseTimeout),
		}),
	)
	require.NoError(s.t, err)
	s.channel = &channel{listener: listener, conn: conn}
	s.t.Cleanup(s.channel.close)
}

// keepNewest closes each connection when the next arrives, since the host's end may not notice that
// a checkpoint has ended it.
func keepNewest(listener net.Listener, arrivals chan net.Conn) {
	defer close(arrivals)
	var last net.Conn
	for {
		conn, err := listener.Accept()
		if last != nil {
			_ = last.Close()
		}
		if err != nil {
			return
		}
		select {
		case <-arrivals:
		default:
		}
		last = conn
		arrivals <- conn
	}
}

// call retries an interrupted call, as the guest protocol allows.
func (s *sandbox) call(attempt func() error) {
	s.t.Helper()
	var err error
	s.eventually("the guest daemon answers", func() bool {
		err = attempt()
		return status.Code(err) != codes.Unavailable
	})
	if err != nil {
		require.NoError(s.t, err, "call the guest daemon\n%s", s.exitMessage())
	}
}

// exitMessage returns why the sandbox has ended, if it has.
func (s *sandbox) exitMessage() string {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	waited, _ := s.driver.Wait(ctx, &isolationv1.WaitRequest{Handle: s.handle})
	return waited.GetDetail()
}

func (s *sandbox) bind() {
	s.t.Helper()
	s.call(func() error {
		_, err := guestv1.NewControlServiceClient(s.channel.conn).Bind(s.ctx, &guestv1.BindRequest{
			SessionId: s.request.GetSandboxId(), Time: timestamppb.Now(), Entropy: []byte(rand.Text() + rand.Text()),
			MemoryBytes: guestMemory, MaxProcesses: guestProcesses,
		})
		return err
	})
}

func (s *sandbox) flushGuest() {
	s.call(func() error {
		_, err := guestv1.NewControlServiceClient(s.channel.conn).Flush(s.ctx, &guestv1.FlushRequest{})
		return err
	})
}

func (s *sandbox) spawn(args ...string) {
	request := &guestv1.StartProcessRequest{Id: newID(), Command: &coppicev1.Command{Args: args}}
	s.call(func() error {
		_, err := guestv1.NewWorkServiceClient(s.channel.conn).StartProcess(s.ctx, request)
		return err
	})
}

// sh runs a script as root, requires that it succeeds, and returns its trimmed output.
func (s *sandbox) sh(script string) string {
	s.t.Helper()
	return s.run(&coppicev1.Command{Args: []string{"sh", "-ec", script}})
}

func (s *sandbox) run(command *coppicev1.Command) string {
	s.t.Helper()
	request := &guestv1.ReadOutputRequest{Id: newID(), Start: command}
	var stdout, stderr []byte
	var exit *coppicev1.Exit
	s.call(func() error {
		stdout, stderr = nil, nil
		stream, err := guestv1.NewWorkServiceClient(s.channel.conn).ReadOutput(s.ctx, request)
		for err == nil && exit == nil {
			var step *guestv1.ReadOutputResponse
			step, err = stream.Recv()
			stdout = append(stdout, step.GetOutput().GetStdout()...)
			stderr = append(stderr, step.GetOutput().GetStderr()...)
			exit = step.GetOutput().GetExit()
		}
		return err
	})
	require.Zero(s.t, exit.GetCode(), "%q: %s%s", command.GetArgs(), stdout, stderr)
	return strings.TrimSpace(string(stdout))
}
