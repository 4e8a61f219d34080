package sandbox

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/fieldmaskpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/templates"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// DefaultTimeout is in seconds.
	DefaultTimeout = 300
	maxTimeout     = 366 * 24 * 3600
	// startTime is how long a sandbox may take to start. Its own timeout counts from when it has.
	startTime = time.Hour
	// DefaultTag is E2B's word for Coppice's.
	DefaultTag = "default"
)

// TemplateName is Coppice's name for a template or a snapshot.
func TemplateName(name string) string {
	name, tag, tagged := strings.Cut(name, ":")
	if !tagged || tag == DefaultTag {
		tag = templates.DefaultTag
	}
	return strings.ToLower(cmp.Or(name, templates.Base)) + ":" + tag
}

// CheckTimeout refuses one that no deadline can be made of.
func CheckTimeout(seconds int64) error {
	if seconds < 0 || seconds > maxTimeout {
		return status.Error(codes.InvalidArgument, "a timeout is from 0 seconds to a year")
	}
	return nil
}

// Create starts a sandbox. It does not sleep when idle, since E2B's timers keep running.
func (all *Sandboxes) Create(ctx context.Context, request *coppicev1.CreateSessionRequest, settings Settings) (_ *Sandbox, err error) {
	if request.Egress, err = all.Egress(ctx, settings); err != nil {
		return nil, err
	}
	request.Template, request.Annotations = TemplateName(settings.Template), settings.annotations(nil)
	request.Ingress = &coppicev1.Ingress{AllPortsPublic: settings.Network.isPublic()}
	request.IdlePolicy = &coppicev1.IdlePolicy{PauseAfter: durationpb.New(0), SuspendAfter: durationpb.New(0)}
	request.DeleteTime = UnlessAdopted()
	created, err := all.Client.Sessions.CreateSession(ctx, request)
	if err != nil {
		return nil, settings.Network.explain(err)
	}
	return all.Adopt(ctx, created.GetSession(), settings.Timeout)
}

// UnlessAdopted is a new sandbox's deadline, in case the edge dies before it has set the real one.
func UnlessAdopted() *timestamppb.Timestamp { return timestamppb.New(time.Now().Add(startTime)) }

// Adopt starts the timeout of a new sandbox, even if its caller has gone.
func (all *Sandboxes) Adopt(ctx context.Context, session *coppicev1.Session, seconds int64) (*Sandbox, error) {
	s, err := all.Of(session)
	if err == nil {
		s.noteKey(ctx)
		err = s.setDeadline(context.WithoutCancel(ctx), seconds)
	}
	if err != nil {
		// Nobody will be told its id.
		if _, err := all.Client.Sessions.DeleteSession(context.WithoutCancel(ctx), &coppicev1.DeleteSessionRequest{Session: session.GetId()}); err != nil {
			slog.WarnContext(ctx, "could not delete a sandbox whose create has failed; it goes at its deadline", "session", session.GetId(), "error", err)
		}
	}
	return s, err
}

// Paused reports whether the sandbox is asleep, on its way there, or has failed and needs a restore.
// One that `coppice down` has suspended is not paused, since its next use wakes it.
func (s *Sandbox) Paused() bool {
	if pausesAt := s.GetSuspendTime(); s.GetSuspendedForShutdown() && (pausesAt == nil || pausesAt.AsTime().After(time.Now())) {
		return false
	}
	return !s.GetRecovering() && slices.Contains([]coppicev1.SessionState{
		coppicev1.SessionState_SESSION_STATE_PAUSING, coppicev1.SessionState_SESSION_STATE_PAUSED,
		coppicev1.SessionState_SESSION_STATE_SUSPENDING, coppicev1.SessionState_SESSION_STATE_SUSPENDED,
		coppicev1.SessionState_SESSION_STATE_FAILED,
	}, s.GetState())
}

// End is when the sandbox times out, or else when it was paused.
func (s *Sandbox) End() time.Time {
	return cmp.Or(s.GetDeleteTime(), s.GetSuspendTime(), s.GetUpdateTime()).AsTime()
}

func (s *Sandbox) update(ctx context.Context, request *coppicev1.UpdateSessionRequest, paths ...string) error {
	request.Session, request.Annotations = s.GetId(), s.Settings.annotations(s.GetAnnotations())
	request.UpdateMask = &fieldmaskpb.FieldMask{Paths: paths}
	updated, err := s.all.Client.Sessions.UpdateSession(ctx, request)
	if err == nil {
		s.Session = updated.GetSession()
	}
	return err
}

// inTurn runs change to its end on the sandbox as it is now, with no other change between.
func (s *Sandbox) inTurn(ctx context.Context, change func(context.Context) error) error {
	defer s.all.turns.take(s.GetId())()
	now, err := s.all.Find(ctx, s.GetId())
	if err != nil {
		return err
	}
	*s = *now
	return change(context.WithoutCancel(ctx))
}

// SetTimeout has the sandbox end, or pause, so many seconds from now.
func (s *Sandbox) SetTimeout(ctx context.Context, seconds int64) error {
	return s.inTurn(ctx, func(ctx context.Context) error {
		if s.Paused() {
			return status.Errorf(codes.NotFound, "sandbox %s is paused, and so has no timeout: connect to it first", s.GetId())
		}
		return s.setDeadline(ctx, seconds)
	})
}

func (s *Sandbox) setDeadline(ctx context.Context, seconds int64) error {
	request, end := &coppicev1.UpdateSessionRequest{}, stillAhead(timestamppb.New(time.Now().Add(time.Duration(seconds)*time.Second)))
	if request.DeleteTime = end; s.Settings.AutoPause {
		request.SuspendTime, request.DeleteTime = end, nil
	}
	return s.update(ctx, request, "annotations", "suspend_time", "delete_time")
}

// sleepSoon replaces the timeout by one that loses nothing, for the time of a step that may be cut off.
func (s *Sandbox) sleepSoon(ctx context.Context) error {
	return s.update(ctx, &coppicev1.UpdateSessionRequest{SuspendTime: UnlessAdopted()}, "annotations", "suspend_time", "delete_time")
}

// Pause stores the sandbox, which then has no timeout.
func (s *Sandbox) Pause(ctx context.Context, withMemory bool) error {
	return s.inTurn(ctx, func(ctx context.Context) error {
		if s.GetState() == coppicev1.SessionState_SESSION_STATE_SUSPENDED && s.Paused() {
			return status.Errorf(codes.FailedPrecondition, "sandbox %s is already paused", s.GetId())
		}
		before := &coppicev1.UpdateSessionRequest{SuspendTime: s.GetSuspendTime(), DeleteTime: s.GetDeleteTime()}
		forgetBefore := s.Settings.Forget
		s.Settings.Forget = new(!withMemory)
		err := s.sleepSoon(ctx)
		if err == nil {
			_, err = s.all.Client.Sessions.SuspendSession(ctx, &coppicev1.SuspendSessionRequest{Session: s.GetId(), DiskOnly: !withMemory})
		}
		if err != nil {
			s.Settings.Forget, before.SuspendTime, before.DeleteTime = forgetBefore, stillAhead(before.GetSuspendTime()), stillAhead(before.GetDeleteTime())
			return pauseFailure(err, s.update(ctx, before, "annotations", "suspend_time", "delete_time"))
		}
		// Another edge may have set a timeout meanwhile.
		return pauseFailure(s.update(ctx, &coppicev1.UpdateSessionRequest{}, "suspend_time", "delete_time"), nil)
	})
}

// pauseFailure keeps a failure from becoming a 409, which the SDKs take for "already paused".
func pauseFailure(err, timeoutErr error) error {
	if code := status.Code(err); code != codes.FailedPrecondition && code != codes.Aborted && code != codes.AlreadyExists && code != codes.Internal {
		return err
	}
	message := strings.ReplaceAll(status.Convert(err).Message(), "--disk-only", `mode="filesystem"`)
	if timeoutErr != nil {
		message += "; its timeout could not be put back either, so it pauses in an hour: " + status.Convert(timeoutErr).Message()
	}
	return status.Error(codes.Internal, message)
}

// stillAhead delays a deadline that is too near, since one must be ahead when it arrives.
func stillAhead(deadline *timestamppb.Timestamp) *timestamppb.Timestamp {
	if soonest := time.Now().Add(time.Second); deadline != nil && deadline.AsTime().Before(soonest) {
		return timestamppb.New(soonest)
	}
	return deadline
}

// Connect wakes the sandbox if need be, and sees to it that it has so many seconds left.
func (s *Sandbox) Connect(ctx context.Context, seconds int64, withMemory bool) error {
	return s.inTurn(ctx, func(ctx context.Context) error {
		switch isNew := s.noteKey(ctx); {
		case s.Paused():
			if err := s.wake(ctx, withMemory); err != nil {
				return err
			}
		case time.Until(s.End()) < time.Duration(seconds)*time.Second:
		case isNew:
			return s.update(ctx, &coppicev1.UpdateSessionRequest{}, "annotations")
		default:
			return nil
		}
		return s.setDeadline(ctx, seconds)
	})
}

func (s *Sandbox) wake(ctx context.Context, withMemory bool) error {
	forget := !withMemory || *cmp.Or(s.Settings.Forget, &s.Settings.ForgetAtTimeout)
	// This waits for a pause that is under way.
	err := s.sleepSoon(ctx)
	switch sessions := s.all.Client.Sessions; {
	case err != nil || !s.Paused():
	case s.GetState() == coppicev1.SessionState_SESSION_STATE_PAUSED:
		_, err = sessions.ResumeSession(ctx, &coppicev1.ResumeSessionRequest{Session: s.GetId()})
	default:
		_, err = sessions.RestoreSession(ctx, &coppicev1.RestoreSessionRequest{Session: s.GetId(), DiskOnly: forget})
	}
	if err != nil || s.Settings.Forget == nil {
		return err
	}
	s.Settings.Forget = nil
	return s.update(ctx, &coppicev1.UpdateSessionRequest{}, "annotations")
}

// ErrAsleep says that traffic does not wake a sandbox.
var ErrAsleep = status.Error(codes.NotFound, NotFound)

// Receive readies a session for traffic. One of Coppice's own wakes by itself.
func (s *Sandbox) Receive(ctx context.Context) error {
	switch {
	case s.Settings == nil || !s.Paused():
		return nil
	case !s.Settings.AutoResume:
		return ErrAsleep
	default:
		return s.Connect(ctx, max(s.Settings.Timeout, DefaultTimeout), true)
	}
}

// SetNetwork replaces all that says what the sandbox may reach.
func (s *Sandbox) SetNetwork(ctx context.Context, network Network, internet *bool) error {
	return s.inTurn(ctx, func(ctx context.Context) error {
		old := s.Settings.Network
		network.AllowPublicTraffic, network.MaskRequestHost, network.HTTPSPorts = old.AllowPublicTraffic, old.MaskRequestHost, old.HTTPSPorts
		s.Settings.Network, s.Settings.Internet = network, internet
		egress, err := s.all.Egress(ctx, *s.Settings)
		if err != nil {
			return err
		}
		return network.explain(s.update(ctx, &coppicev1.UpdateSessionRequest{Egress: egress}, "annotations", "egress"))
	})
}
