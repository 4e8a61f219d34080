package client

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/enum"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Wait says why a call is making no progress.
type Wait struct {
	// Session is set if the call waits for somebody to wake a session. Otherwise it
	// waits for Coppice to be available again.
	Session *coppicev1.SessionWait
	// Shutdown says that Coppice was taken down on purpose.
	Shutdown bool
}

// String describes the wait to a person.
func (w Wait) String() string {
	switch id := w.Session.GetSessionId(); {
	case w.Session.GetState() == coppicev1.SessionState_SESSION_STATE_PAUSED:
		return fmt.Sprintf("%s; waiting for `coppice resume %s`", describeSleep(w.Session), id)
	case w.Session != nil:
		return fmt.Sprintf("%s; waiting for `coppice restore %s`", describeSleep(w.Session), id)
	case w.Shutdown:
		return "Coppice is being taken down, and has suspended the session; waiting for `coppice up`"
	default:
		return "Coppice is unavailable; waiting for it to come back"
	}
}

func describeSleep(wait *coppicev1.SessionWait) string {
	text := fmt.Sprintf("session %s is %s", wait.GetSessionId(), enum.Name(wait.GetState()))
	if reason := wait.GetStateReason(); reason != "" {
		text += " (" + reason + ")"
	}
	return text
}

type (
	onWaitKey     struct{}
	sleepLimitKey struct{}
)

// OnWait returns a context whose calls call notify when they wait for a sleeping session or
// through an outage, and again every ten seconds. notify may be called concurrently.
func OnWait(ctx context.Context, notify func(Wait)) context.Context {
	return context.WithValue(ctx, onWaitKey{}, notify)
}

// WithSleepLimit returns a context whose streams fail with FAILED_PRECONDITION once
// they have waited that long for a session that somebody has paused or suspended. It is for
// callers who cannot pass a Wait on to their user. The limit is checked every ten seconds.
func WithSleepLimit(ctx context.Context, limit time.Duration) context.Context {
	return context.WithValue(ctx, sleepLimitKey{}, limit)
}

func notifyWait(ctx context.Context, wait Wait) {
	if notify, ok := ctx.Value(onWaitKey{}).(func(Wait)); ok {
		notify(wait)
	}
}

// waitForSession handles a stream's notice that its session sleeps, if there is one.
func waitForSession(ctx context.Context, wait *coppicev1.SessionWait) error {
	if wait == nil {
		return nil
	}
	if limit, ok := ctx.Value(sleepLimitKey{}).(time.Duration); ok && wait.GetDuration().AsDuration() >= limit {
		return status.Errorf(codes.FailedPrecondition, "%s, so the wait for its output was given up: its processes go on when it is woken", describeSleep(wait))
	}
	notifyWait(ctx, Wait{Session: wait})
	return nil
}
