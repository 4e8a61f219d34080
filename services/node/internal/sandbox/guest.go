package sandbox

import (
	"cmp"
	"context"
	"crypto/rand"
	"log/slog"
	"maps"
	"strings"
	"syscall"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/telemetry"
	"github.com/coppice/coppice/internal/templates"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/node/internal/channel"
)

const (
	entropyBytes = 64
	// guestProtocol is the newest that this node can drive. A new call or field needs no new version.
	guestProtocol = 1
)

// Bind gives the sandbox to a session. From here on it outlives the node.
func (s *Sandbox) Bind(ctx context.Context, req *nodev1.StartSandboxRequest) error {
	s.busy.Lock()
	defer s.busy.Unlock()

	env := map[string]string{}
	maps.Copy(env, req.GetTemplate().GetEnv())
	maps.Copy(env, req.GetEnv())
	startEnv := templates.StartEnv(req.GetTemplate().GetBuildEnv(), req.GetEnv())
	maps.Copy(startEnv, req.GetPlaceholders())
	bound, err := s.bindGuest(ctx, &guestv1.BindRequest{
		SessionId:      req.GetRef().GetSessionId(),
		Env:            env,
		User:           req.GetTemplate().GetUser(),
		Workdir:        req.GetTemplate().GetWorkdir(),
		GrownDiskBytes: s.grownDisk,
		Start:          &coppicev1.Command{Args: req.GetTemplate().GetStartArgs(), Env: startEnv},
		Continues:      req.GetContinues(),
	})
	if err != nil {
		return err
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	s.record.Sandbox.Ref, s.record.Template, s.record.Session = req.GetRef(), req.GetTemplate(), req.GetSession()
	s.startMeter()
	s.setRules(req.GetRules(), req.GetSchedule())
	s.activity.bind(bound.GetAlone())
	go s.resetConnections(bound.GetConnections())
	// Nobody waits for this: the guest's first connections wait in the sockets.
	go s.keepAttached()
	go s.watchMemory()
	return s.explain(s.save())
}

// Rehearse binds the guest to nobody and has it run a command. Both are several
// times slower the first time, and no caller waits for them now.
func (s *Sandbox) Rehearse(ctx context.Context) error {
	if _, err := s.bindGuest(ctx, &guestv1.BindRequest{SessionId: "coppice"}); err != nil {
		return err
	}
	return s.control(ctx, func(ctx context.Context, guest guestv1.ControlServiceClient) error {
		_, err := guest.Warm(ctx, &guestv1.WarmRequest{})
		return err
	})
}

func (s *Sandbox) bindGuest(ctx context.Context, req *guestv1.BindRequest) (bound *guestv1.BindResponse, err error) {
	if req.AuthorityPem, err = s.host.Authority(ctx); err != nil {
		return nil, err
	}
	req.MemoryBytes, req.MaxProcesses, req.Entropy = s.MemoryBytes(), s.host.Config.MaxProcesses, make([]byte, entropyBytes)
	rand.Read(req.Entropy)
	_, span := telemetry.Continue(ctx, "bind")
	defer func() { span.End(err) }()
	err = s.control(ctx, func(ctx context.Context, guest guestv1.ControlServiceClient) (err error) {
		req.Time = timestamppb.Now()
		bound, err = guest.Bind(ctx, req)
		return err
	})
	return bound, cmp.Or(err, checkProtocol(bound))
}

// checkProtocol refuses the daemon that a newer Coppice's memory has brought.
func checkProtocol(bound *guestv1.BindResponse) error {
	if version := bound.GetProtocolVersion(); version > guestProtocol {
		return status.Errorf(codes.FailedPrecondition,
			"the session's guest daemon speaks protocol %d, and this node speaks %d: upgrade the node, or boot from the disk alone with --disk-only", version, guestProtocol)
	}
	return nil
}

func (s *Sandbox) setClock(ctx context.Context) error {
	return s.control(ctx, func(ctx context.Context, guest guestv1.ControlServiceClient) error {
		_, err := guest.SetClock(ctx, &guestv1.SetClockRequest{Time: timestamppb.Now()})
		return err
	})
}

// flush asks a running guest to write out its caches. One that will not only gets a
// disk as after a power cut: it cannot hold up its own suspend or snapshot.
func (s *Sandbox) flush() { s.flushWith(&guestv1.FlushRequest{}) }

// flushWith is flush, and returns the guest's answer if there is one.
func (s *Sandbox) flushWith(req *guestv1.FlushRequest) (flushed *guestv1.FlushResponse) {
	s.mu.Lock()
	whileRunning, calls := s.calls, s.activity.callsEnded
	s.mu.Unlock()
	if whileRunning.Err() != nil {
		return nil
	}
	err := s.control(whileRunning, func(ctx context.Context, guest guestv1.ControlServiceClient) (err error) {
		flushed, err = guest.Flush(ctx, req)
		return err
	})
	if whileRunning.Err() == nil {
		s.tolerate("flush the guest", err)
	}
	s.note(func(a *activity) {
		a.flushed(flushed.GetAlone() && calls == a.callsEnded)
		a.noteTraffic(flushed.GetTraffic())
	})
	return flushed
}

// control makes one of the node's own calls to the guest, within the time limit.
func (s *Sandbox) control(ctx context.Context, call func(context.Context, guestv1.ControlServiceClient) error) error {
	ctx, cancel := context.WithTimeout(ctx, s.host.Config.GuestTimeout)
	defer cancel()
	defer context.AfterFunc(s.life, cancel)()
	s.note(func(a *activity) { a.cpu.excuse() })
	defer s.note(func(a *activity) { a.cpu.resume() })

	err := s.channel.Call(ctx, func(ctx context.Context, conn *grpc.ClientConn) error {
		return call(ctx, guestv1.NewControlServiceClient(conn))
	})
	if err != nil && ctx.Err() != nil {
		err = status.Errorf(codes.DeadlineExceeded, "the guest daemon did not answer within %s", s.host.Config.GuestTimeout)
	} else if err != nil {
		// By its code, or by the words for a full disk, the guest's failure would be taken for the node's.
		said := strings.ReplaceAll(strings.ToLower(status.Convert(err).Message()), syscall.ENOSPC.Error(), "its disk is full")
		err = status.Errorf(codes.FailedPrecondition, "the guest daemon failed: %.500s", said)
	}
	return s.explain(err)
}

// Relay runs a caller's call on the guest's connection. It ends with Unavailable
// if the sandbox is not running, or stops running meanwhile.
func (s *Sandbox) Relay(ctx context.Context, call func(context.Context, *grpc.ClientConn) error) error {
	return s.relay(ctx, call, true)
}

// Glance is Relay for a call that only measures, and so is no activity.
func (s *Sandbox) Glance(ctx context.Context, call func(context.Context, *grpc.ClientConn) error) error {
	return s.relay(ctx, call, false)
}

func (s *Sandbox) relay(ctx context.Context, call func(context.Context, *grpc.ClientConn) error, counts bool) error {
	s.mu.Lock()
	calls, admitted := s.calls, s.calls.Err() == nil
	if admitted && counts {
		s.activity.beginCall()
	}
	s.mu.Unlock()
	const notRunning, notConnected = "the sandbox is not running", "the sandbox's guest daemon is not connected"
	if !admitted {
		return rpc.NotDelivered(notRunning)
	}
	if counts {
		defer s.note((*activity).endCall)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(calls, cancel)()

	conn, unread, err := s.channel.ConnForCall(ctx)
	if err != nil {
		return rpc.NotDelivered(notConnected)
	}
	switch err = call(ctx, conn); {
	case channel.CutOff(err) && unread():
		return rpc.NotDelivered(notConnected)
	case err != nil && calls.Err() != nil:
		return status.Error(codes.Unavailable, notRunning)
	case channel.CutOff(err):
		return status.Error(codes.Unavailable, notConnected)
	default:
		return channel.Disarm(err)
	}
}

func (s *Sandbox) tolerate(doing string, err error) {
	if err != nil {
		slog.Warn("could not "+doing, "sandbox", s.id, "error", err)
	}
}
