package lifecycle

import (
	"cmp"
	"context"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const (
	// checkTimeout bounds the check before a sleep, which flushes the guest's disk.
	checkTimeout = time.Minute
	// activityTimeout keeps a node that hangs from holding up a read.
	activityTimeout = time.Second
)

// doze puts a running session to sleep if it has been idle for long enough. A report
// cannot know that for certain, so the node is first asked to check the guest. It also
// has the last word, since a command may arrive after that.
func (m *Manager) doze(session *store.Session, reported *nodev1.Sandbox) {
	if time.Now().Before(session.Record.GetSleepRetryTime().AsTime()) || dueSleep(session.GetIdlePolicy(), reported) == nil {
		return
	}
	m.chore("check whether session "+session.GetId()+" is idle", checkTimeout, func(ctx context.Context) error {
		checked, err := m.checkActivity(ctx, session, true)
		if op := dueSleep(session.GetIdlePolicy(), checked); op != nil {
			m.putToSleep(session, op)
		}
		return err
	})
}

// dueSleep returns the suspend or the pause whose idle time has passed, if any. A
// default time also waits for pending work, and a chosen one does not.
func dueSleep(policy *coppicev1.IdlePolicy, sandbox *nodev1.Sandbox) *recordv1.Operation {
	due := func(kind recordv1.OperationKind, after *durationpb.Duration, chosen bool) *recordv1.Operation {
		idleFor := sandbox.GetPendingWork().GetIdleFor()
		if chosen {
			idleFor = sandbox.GetActivity().GetIdleFor()
		}
		if after.AsDuration() == 0 || idleFor.AsDuration() < after.AsDuration() {
			return nil
		}
		return &recordv1.Operation{Kind: kind, IfIdleFor: after, Reason: idleReason(after)}
	}
	return cmp.Or(due(opSuspend, policy.GetSuspendAfter(), policy.GetSuspendChosen()), due(opPause, policy.GetPauseAfter(), policy.GetPauseChosen()))
}

// hasDefaultTime reports whether pending work can hold back a pause or a suspend.
func hasDefaultTime(policy *coppicev1.IdlePolicy) bool {
	return !policy.GetPauseChosen() && policy.GetPauseAfter().AsDuration() > 0 || !policy.GetSuspendChosen() && policy.GetSuspendAfter().AsDuration() > 0
}

// firstSleepIsDefault reports whether pending work holds back the first step of a session's sleep.
func firstSleepIsDefault(policy *coppicev1.IdlePolicy) bool {
	pause, suspend := policy.GetPauseAfter().AsDuration(), policy.GetSuspendAfter().AsDuration()
	if pause > 0 && (suspend == 0 || pause < suspend) {
		return !policy.GetPauseChosen()
	}
	return suspend > 0 && !policy.GetSuspendChosen()
}

func (m *Manager) checkActivity(ctx context.Context, session *store.Session, beforeSleep bool) (sandbox *nodev1.Sandbox, err error) {
	request := &nodev1.CheckActivityRequest{Ref: session.Sandbox(), PendingWork: hasDefaultTime(session.GetIdlePolicy()), BeforeSleep: beforeSleep}
	err = m.fleet.CallOnce(session.GetNode(), func(conn *grpc.ClientConn) error {
		reply, err := nodev1.NewSandboxServiceClient(conn).CheckActivity(ctx, request)
		sandbox = reply.GetSandbox()
		return err
	})
	return sandbox, err
}

// Activity asks a running session's node what it is doing. It is nil if that does
// not say.
func (m *Manager) Activity(ctx context.Context, session *store.Session) *coppicev1.Activity {
	if session.GetState() != running {
		return nil
	}
	var sandbox *nodev1.Sandbox
	policy := session.GetIdlePolicy()
	if policy.GetPauseAfter().AsDuration() > 0 || policy.GetSuspendAfter().AsDuration() > 0 {
		ctx, cancel := context.WithTimeout(ctx, activityTimeout)
		defer cancel()
		sandbox, _ = m.checkActivity(ctx, session, false)
	}
	// If a check is needless or slow, what the node last knew will do.
	if sandbox == nil {
		ctx, cancel := context.WithTimeout(ctx, activityTimeout)
		defer cancel()
		_ = m.fleet.CallOnce(session.GetNode(), func(conn *grpc.ClientConn) error {
			reply, err := nodev1.NewSandboxServiceClient(conn).GetSandbox(ctx, &nodev1.GetSandboxRequest{Ref: session.Sandbox()})
			sandbox = reply.GetSandbox()
			return err
		})
	}
	activity := sandbox.GetActivity()
	if pending := sandbox.GetPendingWork(); activity != nil && pending != nil && firstSleepIsDefault(policy) {
		activity.AwakeReasons = append(activity.AwakeReasons, pending.GetReasons()...)
		activity.IdleFor, activity.WaitingProcess = pending.GetIdleFor(), pending.GetProcess()
	}
	return activity
}

// requestedIdlePolicy marks the times that a request has set as chosen.
func requestedIdlePolicy(asked *coppicev1.IdlePolicy) *coppicev1.IdlePolicy {
	pause, suspend := asked.GetPauseAfter(), asked.GetSuspendAfter()
	return &coppicev1.IdlePolicy{PauseAfter: pause, PauseChosen: pause != nil, SuspendAfter: suspend, SuspendChosen: suspend != nil}
}

// updateIdlePolicy takes from a request the times that a path of its mask names.
func updateIdlePolicy(policy, asked *coppicev1.IdlePolicy, path string) *coppicev1.IdlePolicy {
	policy, asked = cmp.Or(proto.CloneOf(policy), &coppicev1.IdlePolicy{}), requestedIdlePolicy(asked)
	if path == "idle_policy" || strings.HasPrefix(path, "idle_policy.pause_after") {
		policy.PauseAfter, policy.PauseChosen = asked.GetPauseAfter(), asked.GetPauseChosen()
	}
	if path == "idle_policy" || strings.HasPrefix(path, "idle_policy.suspend_after") {
		policy.SuspendAfter, policy.SuspendChosen = asked.GetSuspendAfter(), asked.GetSuspendChosen()
	}
	return policy
}
