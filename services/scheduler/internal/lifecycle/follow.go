package lifecycle

import (
	"cmp"
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// follow brings a session's record in line with its sandbox. The report may be
// older than the record, so the node is asked again.
func (m *Manager) follow(ctx context.Context, session *store.Session) error {
	found, err := m.askNode(ctx, session.GetNode(), session.Sandbox())
	sandbox := found.GetSandbox()
	switch {
	case status.Code(err) == codes.NotFound:
		if redone, err := m.redoLostSuspend(ctx, session); redone || err != nil {
			return err
		}
		session.Record.Stranded, session.Record.Recovery = false, nil
		return m.fail(ctx, session, "node "+session.GetNode()+" no longer has the sandbox")
	case err != nil || stateOf(sandbox) == session.GetState():
		return err
	case sandbox.GetState() == nodev1.SandboxState_SANDBOX_STATE_ENDED:
		return m.salvage(ctx, session, sandbox)
	}
	if session.Record.GetStranded() && stateOf(sandbox) == running {
		// It may have run for all the time that its node was silent.
		session.Record.StopTime = nil
	}
	session.Record.Stranded, session.Record.Recovery = false, nil
	enter(session, stateOf(sandbox), sandbox.GetReason(), 0)
	event := &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_RESUMED, Message: cmp.Or(sandbox.GetReason(), "as its node reports")}
	if session.GetState() == paused {
		event.Type = coppicev1.EventType_EVENT_TYPE_PAUSED
	}
	if err := m.amend(ctx, session, event); err != nil {
		return err
	}
	// Its rules may have changed while it was away, and the next report thaws it.
	return m.pushRules(ctx, session)
}

// askNode reads a sandbox as it is now.
func (m *Manager) askNode(ctx context.Context, node string, ref *nodev1.SandboxRef) (found *nodev1.GetSandboxResponse, _ error) {
	err := m.fleet.CallOnce(node, func(conn *grpc.ClientConn) (err error) {
		found, err = nodev1.NewSandboxServiceClient(conn).GetSandbox(ctx, &nodev1.GetSandboxRequest{Ref: ref}, grpc.WaitForReady(true))
		return err
	})
	return found, err
}

// salvage fails a session whose sandbox has ended, and keeps its disk as a
// snapshot. Until that works the session is stranded, so the disk is not reaped.
func (m *Manager) salvage(ctx context.Context, session *store.Session, ended *nodev1.Sandbox) error {
	head, err := m.snapshotIfAny(ctx, session, session.GetHeadSnapshotId())
	if err != nil {
		return err
	}
	p := m.newPlan(session.GetOrganisation())
	op := &recordv1.Operation{Kind: opSalvage, Reason: ended.GetReason(), EndUnseen: ended.GetEndTime() == nil && session.Record.GetStopTime() == nil}
	stopClock(session, ended.GetEndTime())
	// A session that has been paused since its last snapshot has nothing more on its disk.
	if !ended.GetSaved() || !holdsLastState(head, session) {
		op.Take = p.planTake(session, false, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_CRASH)
	}
	session.State, session.StateReason, session.Record.Stranded, session.Record.Recovery = failed, ended.GetReason(), true, nil
	p.begin(session, op)
	m.inBackground(p)
	return nil
}

// fail marks a session whose sandbox is out of reach, and says what is left of it.
func (m *Manager) fail(ctx context.Context, session *store.Session, reason string) error {
	snapshot, err := m.lastResort(ctx, session)
	if err != nil && status.Code(err) != codes.FailedPrecondition {
		return err
	}
	endUnseen := session.Record.GetStopTime() == nil
	if node, _ := m.fleet.Get(session.GetNode()); session.Record.GetStranded() {
		stopClock(session, node.GetReportTime())
	}
	byHand := "a restore goes back to " + describeTime(snapshot) + ", and loses the work since"
	const mayReturn = ", and the session goes on if it returns"
	switch stranded := session.Record.GetStranded(); {
	case !stranded && snapshot == nil:
		enter(session, failed, reason+"; no snapshot is within reach", 0)
	case !stranded:
		crashed(session, reason, byHand, endUnseen)
	case snapshot == nil:
		enter(session, failed, reason+mayReturn+"; no snapshot is within reach", 0)
	case m.fleet.Remote():
		session.Record.Recovery = newRecovery(session, reason)
		enter(session, failed, reason+"; the session is coming back on another node from "+describeTime(snapshot), 0)
	default:
		enter(session, failed, reason+mayReturn+"; "+byHand, 0)
	}
	return m.amend(ctx, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_FAILED, Message: session.GetStateReason()})
}
