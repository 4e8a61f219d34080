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

	"github.com/coppice/coppice/internal/templatename"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// DefaultTimeout is in seconds.
	DefaultTimeout = 300
	maxTimeout     = 366 * 24 * 3600
	// startTime is how long a sandbox may take to start. Its own timeout begins after it has
	// started.
	startTime = time.Hour
	// DefaultTag is E2B's name for templatename.DefaultTag.
	DefaultTag = "default"
)

// TemplateName converts E2B's name of a template or snapshot to Coppice's.
func TemplateName(name string) string {
	name, tag, tagged := strings.Cut(name, ":")
	if !tagged || tag == DefaultTag {
		tag = templatename.DefaultTag
	}
	return strings.ToLower(cmp.Or(name, templatename.Base)) + ":" + tag
}

// CheckTimeout returns an error for a timeout that is out of range.
func CheckTimeout(seconds int64) error {
	if seconds < 0 || seconds > maxTimeout {
		return status.Error(codes.InvalidArgument, "a timeout is from 0 seconds to a year")
	}
	return nil
}

// Create starts a sandbox. It never sleeps when idle, since programs written for E2B expect their
// timers to keep running.
func (all *Sandboxes) Create(ctx context.Context, request *coppicev1.CreateSessionRequest, settings Settings) (_ *Sandbox, err error) {
	if request.Egress, err = all.Egress(ctx, settings); err != nil {
		return nil, err
	}
	request.Annotations = settings.annotations(nil)
	request.Ingress = &coppicev1.Ingress{AllPortsPublic: settings.Network.isPublic()}
	request.IdlePolicy = &coppicev1.IdlePolicy{PauseAfter: durationpb.New(0), SuspendAfter: durationpb.New(0)}
	request.DeleteTime = ProvisionalDeadline()
	created, err := all.Client.Sessions.CreateSession(ctx, request)
	if err != nil {
		return nil, settings.Network.translateMissingSecret(err)
	}
	return all.StartTimeout(ctx, created.GetSession(), settings.Timeout)
}

// ProvisionalDeadline returns the deadline that applies if the edge dies before setting the real
// one.
func ProvisionalDeadline() *timestamppb.Timestamp { return timestamppb.New(time.Now().Add(startTime)) }

// StartTimeout sets the deadline of a new sandbox, even if the caller has disconnected. If that
// fails, it deletes the sandbox.
func (all *Sandboxes) StartTimeout(ctx context.Context, session *coppicev1.Session, seconds int64) (*Sandbox, error) {
	s, err := all.Of(session)
	if err == nil {
		s.addKey(ctx)
		err = s.setDeadline(context.WithoutCancel(ctx), seconds)
	}
	if err != nil {
		// The caller will never learn its id.
		if _, err := all.Client.Sessions.DeleteSession(context.WithoutCancel(ctx), &coppicev1.DeleteSessionRequest{Session: session.GetId()}); err != nil {
			slog.WarnContext(ctx, "could not delete a sandbox whose create has failed; it will be deleted at its deadline", "session", session.GetId(), "error", err)
		}
	}
	return s, err
}

// Paused reports whether the sandbox is paused or suspended, is becoming so, or has failed and
// needs a restore. A sandbox suspended by `coppice down` does not count, since its next use wakes
// it.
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

// End returns when the sandbox times out, or else when it was paused.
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

// withLock locks the sandbox, reloads it, and runs change to completion even if ctx is cancelled.
func (s *Sandbox) withLock(ctx context.Context, change func(context.Context) error) error {
	defer s.all.locks.lock(s.GetId())()
	now, err := s.all.Find(ctx, s.GetId())
	if err != nil {
		return err
	}
	*s = *now
	return change(context.WithoutCancel(ctx))
}

// SetTimeout makes the sandbox end, or pause, the given number of seconds from now.
func (s *Sandbox) SetTimeout(ctx context.Context, seconds int64) error {
	return s.withLock(ctx, func(ctx context.Context) error {
		if s.Paused() {
			return status.Errorf(codes.NotFound, "sandbox %s is paused, and so has no timeout: connect to it first", s.GetId())
		}
		return s.setDeadline(ctx, seconds)
	})
}

func (s *Sandbox) setDeadline(ctx context.Context, seconds int64) error {
	request, end := &coppicev1.UpdateSessionRequest{}, ensureFuture(timestamppb.New(time.Now().Add(time.Duration(seconds)*time.Second)))
	if request.DeleteTime = end; s.Settings.AutoPause {
		request.SuspendTime, request.DeleteTime = end, nil
	}
	return s.update(ctx, request, "annotations", "suspend_time", "delete_time")
}

// setProvisionalSuspend replaces the timeout with a later suspend, so that nothing is deleted if
// the next step is interrupted.
func (s *Sandbox) setProvisionalSuspend(ctx context.Context) error {
	return s.update(ctx, &coppicev1.UpdateSessionRequest{SuspendTime: ProvisionalDeadline()}, "annotations", "suspend_time", "delete_time")
}

// Pause suspends the sandbox, and removes its timeout.
func (s *Sandbox) Pause(ctx context.Context, withMemory bool) error {
	return s.withLock(ctx, func(ctx context.Context) error {
		if s.GetState() == coppicev1.SessionState_SESSION_STATE_SUSPENDED && s.Paused() {
			return status.Errorf(codes.FailedPrecondition, "sandbox %s is already paused", s.GetId())
		}
		before := &coppicev1.UpdateSessionRequest{SuspendTime: s.GetSuspendTime(), DeleteTime: s.GetDeleteTime()}
		wasDiskOnly := s.Settings.DiskOnly
		s.Settings.DiskOnly = new(!withMemory)
		err := s.setProvisionalSuspend(ctx)
		if err == nil {
			_, err = s.all.Client.Sessions.SuspendSession(ctx, &coppicev1.SuspendSessionRequest{Session: s.GetId(), DiskOnly: !withMemory})
		}
		if err != nil {
			s.Settings.DiskOnly, before.SuspendTime, before.DeleteTime = wasDiskOnly, ensureFuture(before.GetSuspendTime()), ensureFuture(before.GetDeleteTime())
			return pauseFailure(err, s.update(ctx, before, "annotations", "suspend_time", "delete_time"))
		}
		// Another edge may have set a timeout meanwhile.
		return pauseFailure(s.update(ctx, &coppicev1.UpdateSessionRequest{}, "suspend_time", "delete_time"), nil)
	})
}

// pauseFailure stops a failure from becoming a 409, which the SDKs treat as "already paused".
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

// ensureFuture delays a deadline that is too near, since the API refuses one in the past.
func ensureFuture(deadline *timestamppb.Timestamp) *timestamppb.Timestamp {
	if soonest := time.Now().Add(time.Second); deadline != nil && deadline.AsTime().Before(soonest) {
		return timestamppb.New(soonest)
	}
	return deadline
}

// Connect wakes the sandbox if necessary, and makes sure that it has at least the given seconds
// left.
func (s *Sandbox) Connect(ctx context.Context, seconds int64, withMemory bool) error {
	return s.withLock(ctx, func(ctx context.Context) error {
		switch isNew := s.addKey(ctx); {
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
	diskOnly := !withMemory || *cmp.Or(s.Settings.DiskOnly, &s.Settings.DiskOnlyAtTimeout)
	// This also waits for any pause in progress.
	err := s.setProvisionalSuspend(ctx)
	switch sessions := s.all.Client.Sessions; {
	case err != nil || !s.Paused():
	case s.GetState() == coppicev1.SessionState_SESSION_STATE_PAUSED:
		_, err = sessions.ResumeSession(ctx, &coppicev1.ResumeSessionRequest{Session: s.GetId()})
	default:
		_, err = sessions.RestoreSession(ctx, &coppicev1.RestoreSessionRequest{Session: s.GetId(), DiskOnly: diskOnly})
	}
	if err != nil || s.Settings.DiskOnly == nil {
		return err
	}
	s.Settings.DiskOnly = nil
	return s.update(ctx, &coppicev1.UpdateSessionRequest{}, "annotations")
}

// ErrPaused means that a sandbox is paused, and is not set to wake on traffic.
var ErrPaused = status.Error(codes.NotFound, NotFound)

// wakeForTraffic wakes a paused E2B sandbox, if it is set to resume automatically. Other sessions
// are woken by the scheduler.
func (s *Sandbox) wakeForTraffic(ctx context.Context) error {
	switch {
	case s.Settings == nil || !s.Paused():
		return nil
	case !s.Settings.AutoResume:
		return ErrPaused
	default:
		return s.Connect(ctx, max(s.Settings.Timeout, DefaultTimeout), true)
	}
}

// SetNetwork replaces the sandbox's egress settings.
func (s *Sandbox) SetNetwork(ctx context.Context, network Network, internet *bool) error {
	return s.withLock(ctx, func(ctx context.Context) error {
		old := s.Settings.Network
		network.AllowPublicTraffic, network.MaskRequestHost, network.HTTPSPorts = old.AllowPublicTraffic, old.MaskRequestHost, old.HTTPSPorts
		s.Settings.Network, s.Settings.Internet = network, internet
		egress, err := s.all.Egress(ctx, *s.Settings)
		if err != nil {
			return err
		}
		return network.translateMissingSecret(s.update(ctx, &coppicev1.UpdateSessionRequest{Egress: egress}, "annotations", "egress"))
	})
}
