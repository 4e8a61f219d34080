package sessions

import (
	"cmp"
	"context"
	"log/slog"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/policies"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// maxAncestors is how many generations of forks can use a session's own secrets.
const maxAncestors = 64

// Fork starts new sessions from a snapshot of another, which it first takes if none is named.
// actor is the id of the caller's key.
func (m *Manager) Fork(ctx context.Context, org, actor string, req *coppicev1.ForkSessionRequest) (*coppicev1.ForkSessionResponse, error) {
	key := idempotency.KeyOf(org, req)
	childrenKey := key.Stage("children")
	// A repeat must be answered even if the parent or its snapshot has been deleted since.
	if receipt, err := idempotency.Replay(ctx, m.Store, childrenKey); err != nil {
		return nil, err
	} else if receipt != nil {
		return m.forkResponse(ctx, org, receipt)
	}
	if err := cmp.Or(m.CheckKeyRevoked(org), CheckDeadline("delete", req.GetDeleteTime())); err != nil {
		return nil, err
	}
	parent, point, err := m.Runner.Change(ctx, key, req.GetSession(), func(p *lifecycle.Plan, parent *store.Session) error {
		return m.planForkPoint(ctx, p, parent, req)
	})
	if err != nil {
		return nil, err
	}
	from, err := m.Store.Snapshot(ctx, parent, point.GetSnapshotId())
	if err != nil {
		return nil, err
	}
	receipt, err := m.Runner.Perform(ctx, childrenKey, func(p *lifecycle.Plan) error { return planChildren(p, parent, from, actor, req) })
	if err == nil {
		return m.forkResponse(ctx, org, receipt)
	}
	// After a timeout or Unavailable, the children may still be created.
	if ctx.Err() == nil && status.Code(err) != codes.Unavailable {
		m.undoForkPoint(ctx, key, parent, from, req.GetPoint() == nil)
	}
	return nil, err
}

func (m *Manager) forkResponse(ctx context.Context, org string, receipt *recordv1.Receipt) (*coppicev1.ForkSessionResponse, error) {
	children, err := m.Store.Sessions(ctx, org, receipt.GetSessionIds())
	response := &coppicev1.ForkSessionResponse{Snapshot: receipt.GetStartedFrom()}
	for _, id := range receipt.GetSessionIds() {
		if children[id] != nil {
			response.Sessions = append(response.Sessions, children[id].Session)
		}
	}
	return response, err
}

func (m *Manager) planForkPoint(ctx context.Context, p *lifecycle.Plan, parent *store.Session, req *coppicev1.ForkSessionRequest) (err error) {
	var point *recordv1.Snapshot
	switch {
	case req.GetPoint() != nil:
		point, err = m.Store.Snapshot(ctx, parent, req.GetSnapshot())
	case state.HasSandbox(parent.GetState()):
		return p.Snapshot(parent, lifecycle.Take{Full: !req.GetDiskOnly(), Cause: coppicev1.SnapshotCause_SNAPSHOT_CAUSE_FORK})
	default:
		point, err = m.Snapshots.Latest(ctx, parent)
	}
	if err == nil {
		useSnapshot(p, parent, point)
	}
	return err
}

func planChildren(p *lifecycle.Plan, parent *store.Session, from *recordv1.Snapshot, actor string, req *coppicev1.ForkSessionRequest) error {
	p.Receipt.StartedFrom = from.GetSnapshot()
	for range max(req.GetCount(), 1) {
		child := NewRecord(&coppicev1.Session{
			Organisation:     parent.GetOrganisation(),
			Template:         parent.GetTemplate(),
			TemplateDigest:   parent.GetTemplateDigest(),
			Size:             from.GetInfo().GetSize(),
			Env:              parent.GetEnv(),
			Labels:           parent.GetLabels(),
			Egress:           parent.GetEgress(),
			Ingress:          parent.GetIngress(),
			Annotations:      parent.GetAnnotations(),
			Project:          parent.GetProject(),
			User:             parent.GetUser(),
			SnapshotSchedule: parent.GetSnapshotSchedule(),
			Undo:             parent.GetUndo(),
			OnCrash:          parent.GetOnCrash(),
			IdlePolicy:       parent.GetIdlePolicy(),
			ParentSessionId:  parent.GetId(),
			ParentSnapshotId: from.GetSnapshot().GetId(),
		})
		child.DeleteTime, child.Record.Actors = req.GetDeleteTime(), withActor(parent.Record.GetActors(), actor)
		child.Epoch, child.Record.Template = parent.GetEpoch()+1, parent.Record.GetTemplate()
		ancestors := append([]string{parent.GetId()}, parent.Record.GetAncestors()...)
		child.Record.LineageId, child.Record.Ancestors = policies.Subject(parent).GetLineageId(), ancestors[:min(len(ancestors), maxAncestors)]
		start, err := p.Place(child, child.GetSize(), from, req.GetDiskOnly())
		if err != nil {
			return err
		}
		if err := p.Create(child, start); err != nil {
			return err
		}
	}
	return nil
}

// undoForkPoint leaves the parent of a failed fork as it was.
func (m *Manager) undoForkPoint(ctx context.Context, fork idempotency.Key, parent *store.Session, from *recordv1.Snapshot, fromNow bool) {
	_, _, err := m.Runner.Change(ctx, idempotency.NoKey(fork.Org), parent.GetId(), func(p *lifecycle.Plan, parent *store.Session) error {
		idempotency.Withdraw(p.Txn, fork.ReceiptID)
		if fromNow && from.GetSnapshot().GetCause() == coppicev1.SnapshotCause_SNAPSHOT_CAUSE_FORK && state.HasSandbox(parent.GetState()) {
			return m.planDeleteSnapshot(ctx, p, parent, from.GetSnapshot().GetId())
		}
		return nil
	})
	if err != nil {
		slog.Warn("could not remove a failed fork's snapshot", "session", parent.GetId(), "error", err)
	}
}
