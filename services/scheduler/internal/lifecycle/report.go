package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Report takes in a node's report, and holds its sandboxes against the records.
func (m *Manager) Report(ctx context.Context, report *nodev1.ReportRequest) error {
	for name, template := range report.GetTemplates() {
		if err := m.store.OfferTemplate(ctx, name, template); err != nil {
			return err
		}
	}
	if err := m.fleet.Heard(ctx, report.GetStatus()); err != nil {
		return err
	}
	return m.eachOrganisation(func(ctx context.Context, org string) error {
		return m.compare(ctx, org, report.GetStatus().GetNode().GetId(), report.GetSandboxes())
	})(ctx)
}

func (m *Manager) compare(ctx context.Context, org, node string, sandboxes []*nodev1.Sandbox) error {
	reported := map[string][]*nodev1.Sandbox{}
	for _, sandbox := range sandboxes {
		if ref := sandbox.GetRef(); ref.GetOrganisation() == org {
			reported[ref.GetSessionId()] = append(reported[ref.GetSessionId()], sandbox)
		}
	}
	placed, err := m.store.PlacedOn(ctx, org, node)
	if err != nil {
		return err
	}
	involved := slices.Compact(slices.Sorted(slices.Values(slices.AppendSeq(placed, maps.Keys(reported)))))
	sessions, err := m.store.Sessions(ctx, org, involved)
	if err != nil {
		return err
	}

	_, policies, err := m.store.PolicyAndRevision(ctx, org, "")
	if err != nil {
		return err
	}

	for _, id := range involved {
		session := sessions[id]
		if session != nil && !idle(session) {
			continue
		}
		expected := session != nil && session.GetNode() == node && (hasSandbox(session.GetState()) || session.Record.GetStranded())
		agrees := !expected
		var activity *coppicev1.Activity
		for _, sandbox := range reported[id] {
			if expected && sandbox.GetRef().GetGeneration() == session.GetGeneration() {
				agrees = stateOf(sandbox) == session.GetState()
				if sandbox.GetRulesRevision() < session.Record.GetRulesRevision()+policies {
					err = errors.Join(err, m.pushRules(ctx, session))
				}
				activity = sandbox.GetActivity()
			} else {
				// A generation that the record has given up never comes back.
				go m.retire(m.life, node, sandbox.GetRef())
			}
		}
		if !agrees {
			err = errors.Join(err, m.follow(ctx, session))
		} else if activity != nil && session.GetState() == running {
			m.doze(session, activity.GetIdleFor().AsDuration())
		}
	}
	return err
}

func stateOf(sandbox *nodev1.Sandbox) state {
	return map[nodev1.SandboxState]state{
		nodev1.SandboxState_SANDBOX_STATE_RUNNING: running,
		nodev1.SandboxState_SANDBOX_STATE_PAUSED:  paused,
	}[sandbox.GetState()]
}

// follow brings a session's record in line with its sandbox. The report may be
// older than the record, so the node is asked again.
func (m *Manager) follow(ctx context.Context, session *store.Session) error {
	var sandbox *nodev1.Sandbox
	err := m.fleet.Once(session.GetNode(), func(conn *grpc.ClientConn) error {
		reply, err := nodev1.NewSandboxServiceClient(conn).GetSandbox(ctx, &nodev1.GetSandboxRequest{Ref: session.Sandbox()}, grpc.WaitForReady(true))
		sandbox = reply.GetSandbox()
		return err
	})
	switch {
	case status.Code(err) == codes.NotFound:
		session.Record.Stranded = false
		return m.fail(ctx, session, "node "+session.GetNode()+" no longer has the sandbox")
	case err != nil || stateOf(sandbox) == session.GetState():
		return err
	case sandbox.GetState() == nodev1.SandboxState_SANDBOX_STATE_ENDED:
		m.salvage(session, sandbox.GetReason())
		return nil
	}
	session.Record.Stranded = false
	enter(session, stateOf(sandbox), sandbox.GetReason(), 0)
	event := &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_RESUMED, Message: cmp.Or(sandbox.GetReason(), "as its node reports")}
	if session.GetState() == paused {
		event.Type = coppicev1.EventType_EVENT_TYPE_PAUSED
	}
	return m.amend(ctx, session, event)
}

// salvage fails a session whose sandbox has ended, and keeps its disk as a
// snapshot. Until that works the session is stranded, so the disk is not reaped.
func (m *Manager) salvage(session *store.Session, reason string) {
	p := m.newPlan(session.GetOrganisation())
	session.State, session.StateReason, session.Record.Stranded = failed, reason, true
	p.begin(session, &recordv1.Operation{Kind: opSalvage, Reason: reason, Take: p.planTake(session, false, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_CRASH)})
	m.inBackground(p)
}

// fail marks a session whose sandbox is out of reach, and says what is left of it.
func (m *Manager) fail(ctx context.Context, session *store.Session, reason string) error {
	snapshot, err := m.latest(ctx, session)
	if err != nil && status.Code(err) != codes.FailedPrecondition {
		return err
	}
	byHand := "a restore goes back to " + describeTime(snapshot) + ", and loses the work since"
	switch {
	case snapshot == nil:
		enter(session, failed, reason+"; no snapshot is within reach", 0)
	case session.Record.GetStranded():
		enter(session, failed, reason+"; "+byHand, 0)
	default:
		crashed(session, reason, byHand)
	}
	return m.amend(ctx, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_FAILED, Message: session.GetStateReason()})
}

// amend writes a session, unless somebody who knows better has done so meanwhile.
func (m *Manager) amend(ctx context.Context, session *store.Session, event *coppicev1.Event) error {
	txn := m.store.Begin(session.GetOrganisation())
	txn.PutSession(session)
	addEvent(txn, session, event)
	if err := txn.Commit(ctx); !errors.Is(err, store.ErrConflict) {
		return err
	}
	return nil
}
