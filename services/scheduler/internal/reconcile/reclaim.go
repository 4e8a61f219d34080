package reconcile

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/sessions"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// reclaimTimeout bounds the wait for a node that hangs.
const reclaimTimeout = 30 * time.Second

// reclaim handles a reported sandbox that no record expects. If Redis has lost the write that
// started it, as can happen in a failover, the session adopts it. Otherwise it is destroyed, once
// any work that only its disk has is in a snapshot.
func (r *Reconciler) reclaim(node string, ref *nodev1.SandboxRef) {
	r.Jobs.Start(fmt.Sprintf("reclaim generation %d of %s on node %s", ref.GetGeneration(), ref.GetSessionId(), node), reclaimTimeout, func(ctx context.Context) error {
		session, err := r.Store.Session(ctx, ref.GetOrganisation(), ref.GetSessionId())
		switch {
		case status.Code(err) == codes.NotFound:
			return r.reclaimWithoutRecord(ctx, node, ref)
		case err != nil || !session.Idle():
			return err
		case isExpectedOn(node, session) && session.GetGeneration() == ref.GetGeneration():
			return nil
		case isStartLost(session, ref):
			found, err := r.getSandbox(ctx, node, ref)
			if err != nil {
				return err
			}
			return r.adopt(ctx, session, node, found, "Redis had lost the write that started this sandbox, so the session goes on in it with all its work")
		case ref.GetGeneration() > session.GetGeneration():
			// Its start failed, so nobody has used it.
			return r.Runner.Destroy(ctx, node, ref)
		default:
			return r.saveAndDestroy(ctx, node, session, ref)
		}
	})
}

// isStartLost reports whether Redis has lost the write that started a sandbox. That can be seen
// because a generation is written to the record before any node is told of it.
func isStartLost(session *store.Session, ref *nodev1.SandboxRef) bool {
	return ref.GetGeneration() > session.Record.GetLastGeneration()
}

// adopt makes a sandbox the session's current one.
func (r *Reconciler) adopt(ctx context.Context, session *store.Session, node string, found *nodev1.GetSandboxResponse, reason string) error {
	described, err := r.Fleet.Get(node)
	if err != nil {
		return err
	}
	sandbox, stored := found.GetSandbox(), session.Record
	slog.Warn("adopting a sandbox that Redis had lost", "session", session.GetId(), "generation", sandbox.GetRef().GetGeneration(), "node", node)
	snapshots.AddHolder(session, node)
	session.Node, session.Isolation, session.Size = node, described.GetIsolation(), cmp.Or(found.GetSize(), session.GetSize())
	// The lost write may have been a rollback, after which old output cursors are invalid.
	session.Generation, session.Epoch = sandbox.GetRef().GetGeneration(), session.GetEpoch()+1
	stored.LastGeneration, stored.RulesRevision = max(stored.GetLastGeneration(), session.GetGeneration()), max(stored.GetRulesRevision(), sandbox.GetRulesRevision())+1
	stored.Checkpoint, stored.StopTime = nil, nil
	// The start may have been claimed in the bucket, and a claim is deleted together with the bucket's record.
	stored.InBucket = stored.GetInBucket() || r.Fleet.Remote()
	if sandbox.GetState() == nodev1.SandboxState_SANDBOX_STATE_ENDED {
		return r.salvage(ctx, session, sandbox)
	}
	next := state.Status{State: stateOf(sandbox), Reason: reason}
	if next.State == state.Paused {
		next.Pause = state.ByCaller
	}
	return r.transition(ctx, session, state.SandboxAdopted, next, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_RECOVERED, Message: reason})
}

// reclaimWithoutRecord destroys the sandbox of a deleted session. Any other session gets a record
// again: the bucket's if there is one, and otherwise a new one with the same id.
func (r *Reconciler) reclaimWithoutRecord(ctx context.Context, node string, ref *nodev1.SandboxRef) error {
	org, id := ref.GetOrganisation(), ref.GetSessionId()
	// The node is asked only after this. It destroys a deleted session's sandbox before the sign of the delete expires.
	if deleted, err := r.Store.WasDeleted(ctx, org, node, id); err != nil {
		return err
	} else if deleted || r.CheckKeyRevoked(org) != nil {
		return r.Runner.Destroy(ctx, node, ref)
	}
	found, err := r.getSandbox(ctx, node, ref)
	if status.Code(err) == codes.NotFound {
		return nil
	} else if err != nil {
		return err
	}
	saved, err := r.Snapshots.ReadRecord(ctx, org, id)
	if err != nil {
		return err
	} else if len(saved.GetSnapshots()) == 0 {
		return r.adoptAsNew(ctx, node, found)
	}
	session, err := r.restoreRecord(ctx, saved)
	if err != nil || ref.GetGeneration() < session.GetGeneration() {
		return err
	}
	session.UnreportedLoss = nil
	return r.adopt(ctx, session, node, found, "Redis had lost the session's record, so it was read from storage, and the session goes on in its sandbox with all its work")
}

// adoptAsNew builds a record from what the node has kept. The session keeps its owner and its policy.
// A node is not trusted to grant hosts, secrets or ports, and a deadline may have been changed since.
func (r *Reconciler) adoptAsNew(ctx context.Context, node string, found *nodev1.GetSandboxResponse) error {
	const reason = "Redis had lost the session's record. The session goes on in its sandbox with all its work, " +
		"but has lost its snapshots, deadlines, allowed hosts, secrets and public ports: set those again with `coppice update`"
	ref, was := found.GetSandbox().GetRef(), found.GetSession()
	session := sessions.NewRecord(&coppicev1.Session{
		Organisation: ref.GetOrganisation(), Project: was.GetProject(), User: was.GetUser(), Egress: &coppicev1.Egress{Policy: was.GetEgress().GetPolicy()},
		Template: was.GetTemplate(), TemplateDigest: was.GetTemplateDigest(), Env: was.GetEnv(), Labels: was.GetLabels(), Annotations: was.GetAnnotations(),
		SnapshotSchedule: found.GetSandbox().GetSchedule(), Undo: was.GetUndo(), OnCrash: was.GetOnCrash(), IdlePolicy: was.GetIdlePolicy(),
	})
	session.Id, session.Record.Template = ref.GetSessionId(), found.GetTemplate()
	if _, err := r.Store.Session(ctx, ref.GetOrganisation(), was.GetName()); status.Code(err) == codes.NotFound {
		session.Name = was.GetName()
	}
	if err := sessions.ApplyDefaults(session.Session, r.Settings); err != nil {
		return err
	}
	state.AddLoss(session, &coppicev1.Loss{Message: reason})
	return r.adopt(ctx, session, node, found, reason)
}

// saveAndDestroy destroys a sandbox that its session no longer uses. If it had no final snapshot,
// as when its node was unreachable, its disk is first added to the history.
func (r *Reconciler) saveAndDestroy(ctx context.Context, node string, session *store.Session, ref *nodev1.SandboxRef) error {
	found, err := r.getSandbox(ctx, node, ref)
	if status.Code(err) == codes.NotFound {
		return r.Runner.Destroy(ctx, node, ref)
	} else if err != nil {
		return err
	}
	saved, err := r.diskIsSaved(ctx, session, found.GetSandbox())
	if err != nil {
		return err
	}
	if !saved && r.CheckKeyRevoked(ref.GetOrganisation()) == nil {
		snapshot, err := r.Runner.StopAndSnapshot(ctx, node, ref)
		if err != nil {
			return err
		}
		_, err = r.Store.UpdateSession(ctx, ref.GetOrganisation(), ref.GetSessionId(), func(txn *store.Txn, session *store.Session) error {
			snapshots.AddDetached(txn, session, snapshot)
			return nil
		})
		if err != nil {
			return err
		}
	}
	return r.Runner.Destroy(ctx, node, ref)
}
