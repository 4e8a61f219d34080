package lifecycle

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/ids"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// reclaim deals with a reported sandbox that no record expects. If Redis has lost the
// write that started it, as it can in a failover, the session goes on in it. Otherwise
// it is destroyed, once any work that only its disk has is in a snapshot.
func (m *Manager) reclaim(node string, ref *nodev1.SandboxRef) {
	m.chore(fmt.Sprintf("reclaim generation %d of %s on node %s", ref.GetGeneration(), ref.GetSessionId(), node), retireTimeout, func(ctx context.Context) error {
		session, err := m.store.Session(ctx, ref.GetOrganisation(), ref.GetSessionId())
		switch {
		case status.Code(err) == codes.NotFound:
			return m.reclaimWithoutRecord(ctx, node, ref)
		case err != nil || !idle(session):
			return err
		case expects(node, session) && session.GetGeneration() == ref.GetGeneration():
			return nil
		case isForgotten(session, ref):
			found, err := m.askNode(ctx, node, ref)
			if err != nil {
				return err
			}
			return m.adopt(ctx, session, node, found, "Redis had lost the write that started this sandbox, so the session goes on in it with all its work")
		case ref.GetGeneration() > session.GetGeneration():
			// Its start failed, so nobody has used it.
			return m.destroy(ctx, node, ref)
		default:
			return m.saveAndDestroy(ctx, node, ref)
		}
	})
}

// expects reports whether a session counts on a node for its sandbox, or for that sandbox's disk.
func expects(node string, session *store.Session) bool {
	return session.GetNode() == node && (hasSandbox(session.GetState()) || session.Record.GetStranded())
}

// isForgotten reports whether Redis has lost a sandbox's start. A generation is written
// to the record before any node hears of it.
func isForgotten(session *store.Session, ref *nodev1.SandboxRef) bool {
	return ref.GetGeneration() > session.Record.GetLastGeneration()
}

// adopt makes a sandbox the session's own again.
func (m *Manager) adopt(ctx context.Context, session *store.Session, node string, found *nodev1.GetSandboxResponse, reason string) error {
	described, err := m.fleet.Get(node)
	if err != nil {
		return err
	}
	sandbox, r := found.GetSandbox(), session.Record
	slog.Warn("adopting a sandbox that Redis had lost", "session", session.GetId(), "generation", sandbox.GetRef().GetGeneration(), "node", node)
	noteNode(session, node)
	session.Node, session.Isolation, session.Size = node, described.GetIsolation(), cmp.Or(found.GetSize(), session.GetSize())
	// What was lost may have been a rollback, after which old cursors must not be used.
	session.Generation, session.Epoch = sandbox.GetRef().GetGeneration(), session.GetEpoch()+1
	r.LastGeneration, r.RulesRevision = max(r.GetLastGeneration(), session.GetGeneration()), max(r.GetRulesRevision(), sandbox.GetRulesRevision())+1
	r.Stranded, r.Recovery, r.Checkpoint, r.StopTime, r.Dozing = false, nil, nil, nil, false
	// The start may have been claimed in storage, and a claim is removed with the dossier.
	r.Filed = r.GetFiled() || m.fleet.Remote()
	if sandbox.GetState() == nodev1.SandboxState_SANDBOX_STATE_ENDED {
		return m.salvage(ctx, session, sandbox)
	}
	enter(session, stateOf(sandbox), reason, 0)
	r.PausedByCaller = session.GetState() == paused
	return m.amend(ctx, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_RECOVERED, Message: reason})
}

// reclaimWithoutRecord destroys the sandbox of a deleted session, and gives any other a
// record again: the copy in storage if there is one, or else a new one under the same id.
func (m *Manager) reclaimWithoutRecord(ctx context.Context, node string, ref *nodev1.SandboxRef) error {
	org, id := ref.GetOrganisation(), ref.GetSessionId()
	// The node is asked after this, since it destroys the sandbox before its garbage is forgotten.
	if deleted, err := m.store.WasDeleted(ctx, org, node, id); err != nil {
		return err
	} else if deleted || m.barred(org) != nil {
		return m.destroy(ctx, node, ref)
	}
	found, err := m.askNode(ctx, node, ref)
	if status.Code(err) == codes.NotFound {
		return nil
	} else if err != nil {
		return err
	}
	dossier, err := m.readDossier(ctx, org, id)
	if err != nil {
		return err
	} else if len(dossier.GetSnapshots()) == 0 {
		return m.adoptAsNew(ctx, node, found)
	}
	session, err := m.restoreDossier(ctx, dossier)
	if err != nil || ref.GetGeneration() < session.GetGeneration() {
		return err
	}
	session.UnreportedLoss = nil
	return m.adopt(ctx, session, node, found, "Redis had lost the session's record, so it was read from storage, and the session goes on in its sandbox with all its work")
}

// adoptAsNew makes a session of what its node has kept. The session keeps its owner and its
// policy. It gets no host, secret or port on a node's word, nor a deadline that may have been moved.
func (m *Manager) adoptAsNew(ctx context.Context, node string, found *nodev1.GetSandboxResponse) error {
	const reason = "Redis had lost the session's record. The session goes on in its sandbox with all its work, " +
		"but has lost its snapshots, deadlines, allowed hosts, secrets and public ports: set those again with `coppice update`"
	ref, was := found.GetSandbox().GetRef(), found.GetSession()
	session := newSession(&coppicev1.Session{
		Organisation: ref.GetOrganisation(), Project: was.GetProject(), User: was.GetUser(), Egress: &coppicev1.Egress{Policy: was.GetEgress().GetPolicy()},
		Template: was.GetTemplate(), TemplateDigest: was.GetTemplateDigest(), Env: was.GetEnv(), Labels: was.GetLabels(), Annotations: was.GetAnnotations(),
		SnapshotSchedule: found.GetSandbox().GetSchedule(), Undo: was.GetUndo(), OnCrash: was.GetOnCrash(), IdlePolicy: was.GetIdlePolicy(),
	})
	session.Id, session.Record.Template = ref.GetSessionId(), found.GetTemplate()
	if _, err := m.store.Session(ctx, ref.GetOrganisation(), was.GetName()); status.Code(err) == codes.NotFound {
		session.Name = was.GetName()
	}
	if err := settle(session.Session, m.defaults); err != nil {
		return err
	}
	addLoss(session, &coppicev1.Loss{Message: reason})
	return m.adopt(ctx, session, node, found, reason)
}

// saveAndDestroy destroys a sandbox that the session has given up. If that was without a
// last snapshot, as when its node was out of reach, its disk is first added to the history.
func (m *Manager) saveAndDestroy(ctx context.Context, node string, ref *nodev1.SandboxRef) error {
	found, err := m.askNode(ctx, node, ref)
	if err != nil && status.Code(err) != codes.NotFound {
		return err
	}
	if err == nil && !found.GetSandbox().GetSaved() && m.barred(ref.GetOrganisation()) == nil {
		snapshot, err := m.endAndSnapshot(ctx, node, ref)
		if err != nil {
			return err
		}
		_, err = m.edit(ctx, ref.GetOrganisation(), ref.GetSessionId(), func(txn *store.Txn, session *store.Session) error {
			keepAside(txn, session, snapshot)
			return nil
		})
		if err != nil {
			return err
		}
	}
	return m.destroy(ctx, node, ref)
}

// endAndSnapshot ends a sandbox that the session has given up, and takes a snapshot of its disk.
func (m *Manager) endAndSnapshot(ctx context.Context, node string, ref *nodev1.SandboxRef) (*recordv1.Snapshot, error) {
	snapshot := &recordv1.Snapshot{Node: node, Snapshot: &coppicev1.Snapshot{
		Id: ids.Snapshot.For(fmt.Sprint(node, ref.GetSessionId(), ref.GetGeneration())), SessionId: ref.GetSessionId(),
		Kind: coppicev1.SnapshotKind_SNAPSHOT_KIND_DISK, Cause: coppicev1.SnapshotCause_SNAPSHOT_CAUSE_CRASH, Durability: coppicev1.Durability_DURABILITY_LOCAL,
	}}
	return snapshot, m.fleet.Call(ctx, node, func(client nodev1.SandboxServiceClient) error {
		taken, err := client.TakeSnapshot(ctx, &nodev1.TakeSnapshotRequest{Ref: ref, SnapshotId: snapshot.GetSnapshot().GetId(), End: true})
		snapshot.Info, snapshot.Snapshot.CreateTime = taken.GetInfo(), taken.GetInfo().GetTime()
		return err
	})
}

// keepAside adds a snapshot that the session's present state does not descend from.
func keepAside(txn *store.Txn, session *store.Session, snapshot *recordv1.Snapshot) {
	id := snapshot.GetSnapshot().GetId()
	snapshot.Detour = &recordv1.Detour{Time: snapshot.GetSnapshot().GetCreateTime(), SnapshotId: session.GetHeadSnapshotId()}
	noteNode(session, snapshot.GetNode())
	tidySoon(session)
	txn.PutSnapshot(snapshot)
	addEvent(txn, session, &coppicev1.Event{
		Type: coppicev1.EventType_EVENT_TYPE_SNAPSHOT_CREATED, SnapshotId: id,
		Message: fmt.Sprintf("node %s still had the disk of an earlier sandbox, so the files that it held last are in snapshot %s", snapshot.GetNode(), id),
	})
}
