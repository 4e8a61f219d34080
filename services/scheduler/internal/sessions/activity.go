package sessions

import (
	"context"
	"slices"
	"time"

	"google.golang.org/grpc"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const (
	// CheckTimeout bounds a check before a sleep, which flushes the guest's disk.
	CheckTimeout = time.Minute
	// activityTimeout keeps a node that hangs from delaying a read.
	activityTimeout = time.Second
)

// CheckActivity has a session's node examine whether the guest is idle.
func (m *Manager) CheckActivity(ctx context.Context, session *store.Session, beforeSleep bool) (*nodev1.Sandbox, error) {
	// Pending work delays only a default idle time, so otherwise the guest need not look for it.
	idle := session.GetIdlePolicy()
	hasDefaultTime := !idle.GetPauseChosen() && idle.GetPauseAfter().AsDuration() > 0 || !idle.GetSuspendChosen() && idle.GetSuspendAfter().AsDuration() > 0
	return m.checkActivity(ctx, session.GetNode(), &nodev1.CheckActivityRequest{Ref: session.Sandbox(), PendingWork: hasDefaultTime, BeforeSleep: beforeSleep})
}

func (m *Manager) checkActivity(ctx context.Context, node string, request *nodev1.CheckActivityRequest) (sandbox *nodev1.Sandbox, _ error) {
	err := m.Fleet.CallOnce(node, func(conn *grpc.ClientConn) error {
		reply, err := nodev1.NewSandboxServiceClient(conn).CheckActivity(ctx, request)
		sandbox = reply.GetSandbox()
		return err
	})
	return sandbox, err
}

// hasPendingWork reports whether one of a running session's processes would go on by itself, or might.
func (m *Manager) hasPendingWork(ctx context.Context, session *store.Session) bool {
	ctx, cancel := context.WithTimeout(ctx, CheckTimeout)
	defer cancel()
	sandbox, err := m.checkActivity(ctx, session.GetNode(), &nodev1.CheckActivityRequest{Ref: session.Sandbox(), PendingWork: true, BeforeSleep: true, EvenIfBusy: true})
	work := sandbox.GetPendingWork()
	return err != nil || work.GetProcess() != "" || slices.Contains(work.GetReasons(), coppicev1.AwakeReason_AWAKE_REASON_PROCESS)
}

// Activity asks a running session's node what the session is doing. It returns nil if the node does not answer.
func (m *Manager) Activity(ctx context.Context, session *store.Session) *coppicev1.Activity {
	if session.GetState() != state.Running {
		return nil
	}
	var sandbox *nodev1.Sandbox
	idle := session.GetIdlePolicy()
	if idle.GetPauseAfter().AsDuration() > 0 || idle.GetSuspendAfter().AsDuration() > 0 {
		ctx, cancel := context.WithTimeout(ctx, activityTimeout)
		defer cancel()
		sandbox, _ = m.CheckActivity(ctx, session, false)
	}
	// If a check is not needed or is slow, the node's last measurement is used.
	if sandbox == nil {
		ctx, cancel := context.WithTimeout(ctx, activityTimeout)
		defer cancel()
		_ = m.Fleet.CallOnce(session.GetNode(), func(conn *grpc.ClientConn) error {
			reply, err := nodev1.NewSandboxServiceClient(conn).GetSandbox(ctx, &nodev1.GetSandboxRequest{Ref: session.Sandbox()})
			sandbox = reply.GetSandbox()
			return err
		})
	}
	activity := sandbox.GetActivity()
	if pending := sandbox.GetPendingWork(); activity != nil && pending != nil && firstSleepIsDefault(idle) {
		activity.AwakeReasons = append(activity.AwakeReasons, pending.GetReasons()...)
		activity.IdleFor, activity.WaitingProcess = pending.GetIdleFor(), pending.GetProcess()
	}
	return activity
}

// firstSleepIsDefault reports whether the shorter of the two idle times is a default, which pending work delays.
func firstSleepIsDefault(idle *coppicev1.IdlePolicy) bool {
	pause, suspend := idle.GetPauseAfter().AsDuration(), idle.GetSuspendAfter().AsDuration()
	if pause > 0 && (suspend == 0 || pause < suspend) {
		return !idle.GetPauseChosen()
	}
	return suspend > 0 && !idle.GetSuspendChosen()
}
