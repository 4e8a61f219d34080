package sessions

import (
	"cmp"
	"context"
	"log/slog"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/policies"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// maxAncestors is how many generations of forks can use a session's own secrets.
const maxAncestors = 64

// Fork starts new sessions from a snapshot of another, which it first takes if none is named.
// actor is the id of the caller's key.
func (m *Manager) Fork(ctx context.Context, org, actor string, req *coppicev1.ForkSessionRequest) (*coppicev1.ForkSessionResponse, error) {
	key, fromNow := idempotency.KeyOf(org, req), req.GetPoint() == nil
	childrenKey := key.Stage("children")
	var point *forkPoint
	if fromNow {
		// A repeat must be answered even if the parent or its snapshot has been deleted since.
		receipt, err := idempotency.Replay(ctx, m.Store, childrenKey)
		if receipt != nil && err == nil {
			return m.forkResponse(ctx, org, receipt, nil)
		} else if err != nil {
			return nil, err
		}
		if point, err = m.takeForkPoint(ctx, key, req); err != nil {
			return nil, err
		}
	}
	var planned []*store.Session
	receipt, err := m.Runner.Perform(ctx, childrenKey.Optimistic(), func(p *lifecycle.Plan) (err error) {
		if !fromNow {
			if point, err = m.findForkPoint(ctx, p, key, req); err != nil {
				return err
			}
		}
		planned, err = planChildren(p, point.parent, point.snapshot, actor, req)
		return err
	})
	if err == nil {
		return m.forkResponse(ctx, org, receipt, planned)
	}
	// After a timeout or Unavailable, the children may still be created.
	if point != nil && ctx.Err() == nil && status.Code(err) != codes.Unavailable {
		m.undoForkPoint(ctx, key, point, fromNow)
	}
	return nil, err
}

// forkResponse reads the children, unless they are the planned ones.
func (m *Manager) forkResponse(ctx context.Context, org string, receipt *recordv1.Receipt, planned []*store.Session) (_ *coppicev1.ForkSessionResponse, err error) {
	children := map[string]*store.Session{}
	for _, child := range planned {
		children[child.GetId()] = child
	}
	if children[receipt.GetSessionIds()[0]] == nil {
		children, err = m.Store.Sessions(ctx, org, receipt.GetSessionIds())
	}
	response := &coppicev1.ForkSessionResponse{Snapshot: receipt.GetStartedFrom()}
	for _, id := range receipt.GetSessionIds() {
		if children[id] != nil {
			response.Sessions = append(response.Sessions, children[id].Session)
		}
	}
	return response, err
}

// forkPoint is what a fork's children start from.
type forkPoint struct {
	parent   *store.Session
	snapshot *recordv1.Snapshot
}

func (m *Manager) checkFork(org string, req *coppicev1.ForkSessionRequest) error {
	return cmp.Or(m.CheckKeyRevoked(org), CheckDeadline("delete", req.GetDeleteTime()))
}

// takeForkPoint takes a snapshot of the parent, or picks its latest if it has no sandbox.
func (m *Manager) takeForkPoint(ctx context.Context, key idempotency.Key, req *coppicev1.ForkSessionRequest) (*forkPoint, error) {
	if err := m.checkFork(key.Org, req); err != nil {
		return nil, err
	}
	parent, receipt, err := m.Runner.Change(ctx, key, req.GetSession(), func(p *lifecycle.Plan, parent *store.Session) error {
		if state.HasSandbox(parent.GetState()) {
			return p.Snapshot(parent, lifecycle.Take{Full: !req.GetDiskOnly(), Cause: coppicev1.SnapshotCause_SNAPSHOT_CAUSE_FORK})
		}
		latest, err := m.Snapshots.Latest(ctx, parent)
		if err == nil {
			useSnapshot(p, parent, latest)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	snapshot, err := m.Store.Snapshot(ctx, parent, receipt.GetSnapshotId())
	return &forkPoint{parent, snapshot}, err
}

// findForkPoint picks the snapshot that a request names, as a part of the plan for its children.
func (m *Manager) findForkPoint(ctx context.Context, p *lifecycle.Plan, key idempotency.Key, req *coppicev1.ForkSessionRequest) (*forkPoint, error) {
	if err := m.checkFork(key.Org, req); err != nil {
		return nil, err
	}
	parent, err := m.Store.AwaitSession(ctx, key.Org, req.GetSession(), (*store.Session).Idle)
	if err != nil {
		return nil, err
	}
	snapshot, err := m.Store.Snapshot(ctx, parent, req.GetSnapshot())
	if err != nil {
		return nil, err
	}
	if retention.JustUsed(snapshot, time.Now()) {
		// Without a write to the parent, the forks of a rollout loop do not conflict with one another.
		p.Txn.RequireUnchanged(parent)
	} else {
		useSnapshot(p, parent, snapshot)
	}
	picked := &recordv1.Receipt{SessionIds: []string{parent.GetId()}, SnapshotId: snapshot.GetSnapshot().GetId()}
	return &forkPoint{parent, snapshot}, idempotency.Include(ctx, m.Store, p.Txn, key, picked)
}

func planChildren(p *lifecycle.Plan, parent *store.Session, from *recordv1.Snapshot, actor string, req *coppicev1.ForkSessionRequest) (children []*store.Session, _ error) {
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
			return nil, err
		}
		if err := p.Create(child, start); err != nil {
			return nil, err
		}
		children = append(children, child)
	}
	return children, nil
}

// undoForkPoint leaves the parent of a failed fork as it was.
func (m *Manager) undoForkPoint(ctx context.Context, fork idempotency.Key, point *forkPoint, fromNow bool) {
	if _, err := idempotency.Replay(ctx, m.Store, fork); status.Code(err) == codes.InvalidArgument {
		return // The receipt is that of another request with the same id.
	}
	parent, from := point.parent, point.snapshot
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
