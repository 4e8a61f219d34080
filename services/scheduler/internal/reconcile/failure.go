package reconcile

import (
	"cmp"
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// updateFromNode changes a session's record to match its sandbox. The report may be older than the
// record, so the node is asked again first.
func (r *Reconciler) updateFromNode(ctx context.Context, session *store.Session) error {
	found, err := r.getSandbox(ctx, session.GetNode(), session.Sandbox())
	sandbox := found.GetSandbox()
	switch {
	case status.Code(err) == codes.NotFound:
		if redone, err := r.Snapshots.RedoLostSuspend(ctx, session); redone || err != nil {
			return err
		}
		return r.failMissing(ctx, session)
	case err != nil || stateOf(sandbox) == session.GetState():
		return err
	case sandbox.GetState() == nodev1.SandboxState_SANDBOX_STATE_ENDED:
		return r.salvage(ctx, session, sandbox)
	}

	before, next := state.Of(session), state.Status{State: stateOf(sandbox), Reason: sandbox.GetReason()}
	event := &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_RESUMED, Message: cmp.Or(sandbox.GetReason(), "as its node reports")}
	if next.State == state.Paused {
		next.Pause, event.Type = reportedPauseCause(before, sandbox), coppicev1.EventType_EVENT_TYPE_PAUSED
	} else if before.Stranded() {
		// The sandbox may have run for the whole time that its node was silent.
		session.Record.StopTime = nil
	}
	if err := r.transition(ctx, session, state.NodeReported, next, event); err != nil {
		return err
	}
	// The rules may have changed while the node was away, and the next report lets the sandbox run.
	return r.Policies.Push(ctx, session)
}

func reportedPauseCause(before state.Status, sandbox *nodev1.Sandbox) recordv1.PauseCause {
	switch {
	case before.Pause == state.ByCaller:
		return state.ByCaller
	case sandbox.GetReason() != "":
		// A node gives a reason only for a pause that it has made itself.
		return state.ByNode
	default:
		return state.ByLostRecords
	}
}

// getSandbox reads a sandbox's current state from its node.
func (r *Reconciler) getSandbox(ctx context.Context, node string, ref *nodev1.SandboxRef) (found *nodev1.GetSandboxResponse, _ error) {
	err := r.Fleet.CallOnce(node, func(conn *grpc.ClientConn) (err error) {
		found, err = nodev1.NewSandboxServiceClient(conn).GetSandbox(ctx, &nodev1.GetSandboxRequest{Ref: ref}, grpc.WaitForReady(true))
		return err
	})
	return found, err
}

// transition writes a session's next status with an event, unless the record has changed meanwhile.
func (r *Reconciler) transition(ctx context.Context, session *store.Session, trigger state.Trigger, next state.Status, event *coppicev1.Event) error {
	if err := state.Transition(session, trigger, next); err != nil {
		return err
	}
	return r.tryWrite(ctx, session, event)
}

func (r *Reconciler) tryWrite(ctx context.Context, session *store.Session, event *coppicev1.Event) error {
	txn := r.Store.Begin(session.GetOrganisation())
	state.AddEvent(txn, session, event)
	_, err := txn.TryPutSession(ctx, session)
	return err
}

// salvage saves the disk of a sandbox that has crashed, and then starts the recovery without waiting for the next pass.
func (r *Reconciler) salvage(ctx context.Context, session *store.Session, ended *nodev1.Sandbox) error {
	p := r.Runner.NewPlan(session.GetOrganisation())
	if err := p.Salvage(ctx, session, ended); err != nil {
		return err
	}
	go func() {
		if ctx := r.Jobs.Context(); p.Execute(ctx) == nil {
			_ = r.processDeadline(ctx, session) // The next pass tries again.
		}
	}()
	return nil
}

// failMissing fails a session whose node reports, but no longer has the sandbox.
func (r *Reconciler) failMissing(ctx context.Context, session *store.Session) error {
	reason := "node " + session.GetNode() + " no longer has the sandbox"
	snapshot, err := r.restorePoint(ctx, session)
	switch {
	case err != nil:
	case snapshot == nil:
		err = state.Transition(session, state.SandboxLost, state.Status{State: state.Failed, Failure: state.SandboxMissing, Reason: reason + noSnapshot})
	default:
		err = state.RecordCrash(session, state.SandboxLost, state.Crash{
			Cause: state.SandboxMissing, Reason: reason, Advice: restoreAdvice(snapshot), EndUnseen: session.Record.GetStopTime() == nil,
		})
	}
	if err != nil {
		return err
	}
	return r.tryWrite(ctx, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_FAILED, Message: session.GetStateReason()})
}

// failSilent fails a session whose node has stopped reporting. In a fleet it is then recovered on another node.
func (r *Reconciler) failSilent(ctx context.Context, session *store.Session) error {
	snapshot, err := r.restorePoint(ctx, session)
	if err != nil {
		return err
	}
	node, _ := r.Fleet.Get(session.GetNode())
	state.StopClock(session, node.GetReportTime())

	const mayReturn = ", and the session goes on if it returns"
	next := state.Status{State: state.Failed, Failure: state.NodeSilent, Reason: "node " + session.GetNode() + " stopped reporting"}
	switch {
	case snapshot == nil:
		next.Reason += mayReturn + noSnapshot
	case r.Fleet.Remote():
		next.Recovery = state.NewRecovery(session, next.Reason)
		next.Reason += "; the session is coming back on another node from " + snapshots.Describe(snapshot)
	default:
		next.Reason += mayReturn + "; " + restoreAdvice(snapshot)
	}
	return r.transition(ctx, session, state.SandboxLost, next, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_FAILED, Message: next.Reason})
}

const noSnapshot = "; no snapshot is within reach"

// restorePoint returns the snapshot that a restore would start from, or nil if there is none.
func (r *Reconciler) restorePoint(ctx context.Context, session *store.Session) (*recordv1.Snapshot, error) {
	snapshot, err := r.Snapshots.LatestOrOrigin(ctx, session)
	if status.Code(err) == codes.FailedPrecondition {
		return nil, nil
	}
	return snapshot, err
}

func restoreAdvice(snapshot *recordv1.Snapshot) string {
	return "a restore goes back to " + snapshots.Describe(snapshot) + ", and loses the work since"
}

// attemptRecovery starts the next attempt at bringing a failed session back.
func (r *Reconciler) attemptRecovery(ctx context.Context, session *store.Session) error {
	if state.Of(session).Stranded() && !r.Fleet.LeaseExpired(session.GetNode()) {
		return nil
	}
	state.CountRecoveryAttempt(session)

	p := r.Runner.NewPlan(session.GetOrganisation())
	failure := p.Recover(ctx, session)
	if failure == nil {
		p.Start()
		return nil
	}
	if err := state.RecordFailedRecovery(p.Txn, session, "could not recover the session: "+status.Convert(failure).Message()); err != nil {
		return err
	}
	_, err := p.Txn.TryPutSession(ctx, session)
	return err
}
