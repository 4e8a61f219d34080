package sandbox

import (
	"context"
	"strings"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/rpc"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	"github.com/coppice/coppice/services/node/internal/channel"
)

// GuestCall makes one call on the connection to a guest daemon.
type GuestCall func(context.Context, grpc.ClientConnInterface) error

// Relay makes a client's call to the guest. It fails with Unavailable if the sandbox is
// not running, or stops running during the call.
func (s *Sandbox) Relay(ctx context.Context, call GuestCall) error {
	return s.relay(ctx, call, true)
}

// Observe is Relay for a call that does not count as activity, and so does not keep the
// sandbox awake.
func (s *Sandbox) Observe(ctx context.Context, call GuestCall) error {
	return s.relay(ctx, call, false)
}

func (s *Sandbox) relay(ctx context.Context, call GuestCall, isActivity bool) error {
	s.mu.Lock()
	whileRunning, accepted := s.whileRunning, s.whileRunning.Err() == nil
	if accepted && isActivity {
		s.activity.beginCall()
	}
	s.mu.Unlock()
	const notRunning, notConnected = "the sandbox is not running", "the sandbox's guest daemon is not connected"
	if !accepted {
		return rpc.NotDelivered(notRunning)
	}
	if isActivity {
		defer s.updateActivity((*activity).endCall)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(whileRunning, cancel)()

	conn, undelivered, err := s.channel.Conn(ctx)
	if err != nil {
		return rpc.NotDelivered(notConnected)
	}
	switch err = call(ctx, conn); {
	case channel.IsDisconnect(err) && undelivered():
		return rpc.NotDelivered(notConnected)
	case err != nil && whileRunning.Err() != nil:
		return status.Error(codes.Unavailable, notRunning)
	case channel.IsDisconnect(err):
		return status.Error(codes.Unavailable, notConnected)
	default:
		return channel.SanitizeError(err)
	}
}

// controlCall makes one idempotent call to a guest daemon's control service.
type controlCall func(context.Context, guestv1.ControlServiceClient) error

// control makes one of the node's own calls to the guest, within the guest timeout.
func (s *Sandbox) control(ctx context.Context, call controlCall) error {
	ctx, cancel := context.WithTimeout(ctx, s.host.Config.GuestTimeout)
	defer cancel()
	defer context.AfterFunc(s.lifetime, cancel)()
	s.updateActivity(func(a *activity) { a.cpu.beginExclusion() })
	defer s.updateActivity(func(a *activity) { a.cpu.endExclusion() })

	err := s.callAcrossReconnects(ctx, call)
	if err != nil && ctx.Err() != nil {
		err = status.Errorf(codes.DeadlineExceeded, "the guest daemon did not answer within %s", s.host.Config.GuestTimeout)
	} else if err != nil {
		// Replace the guest's status code and its ENOSPC text. Either would make the
		// guest's failure look like the node's.
		message := strings.ReplaceAll(strings.ToLower(status.Convert(err).Message()), syscall.ENOSPC.Error(), "its disk is full")
		err = status.Errorf(codes.FailedPrecondition, "the guest daemon failed: %.500s", message)
	}
	return s.explain(err)
}

// callAcrossReconnects repeats a call for as long as a disconnect interrupts it.
func (s *Sandbox) callAcrossReconnects(ctx context.Context, call controlCall) error {
	for {
		conn, _, err := s.channel.Conn(ctx)
		if err != nil {
			return err
		}
		if err = call(ctx, guestv1.NewControlServiceClient(conn)); !channel.IsDisconnect(err) || rpc.Sleep(ctx, time.Millisecond) != nil {
			return err
		}
	}
}

func (s *Sandbox) setClock(ctx context.Context) error {
	return s.control(ctx, func(ctx context.Context, guest guestv1.ControlServiceClient) error {
		_, err := guest.SetClock(ctx, &guestv1.SetClockRequest{Time: timestamppb.Now()})
		return err
	})
}

// flushGuest asks a running guest to write out its caches, and returns its answer, if any.
// A failure is only logged, so that a guest cannot block its own suspend or snapshot. Its
// disk is then saved as a power cut would leave it.
func (s *Sandbox) flushGuest(req *guestv1.FlushRequest) (flushed *guestv1.FlushResponse) {
	s.mu.Lock()
	whileRunning, callsEnded := s.whileRunning, s.activity.callsEnded
	s.mu.Unlock()
	if whileRunning.Err() != nil {
		return nil
	}
	err := s.control(whileRunning, func(ctx context.Context, guest guestv1.ControlServiceClient) (err error) {
		flushed, err = guest.Flush(ctx, req)
		return err
	})
	if whileRunning.Err() == nil {
		s.warnOnError("flush the guest", err)
	}
	s.updateActivity(func(a *activity) {
		a.flushed(flushed.GetAlone() && callsEnded == a.callsEnded)
		a.recordTraffic(flushed.GetTraffic())
	})
	return flushed
}
