package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"log/slog"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// checkNodes fails the sessions of nodes that have been silent for too long.
func (m *Manager) checkNodes(ctx context.Context) error {
	lost, err := m.fleet.Refresh(ctx)
	for _, node := range lost {
		// An unreachable organisation must not delay the next Refresh, or another node's sessions.
		m.chore("take the sessions of node "+node+" over", stepsTimeout, func(ctx context.Context) error {
			err := m.eachOrganisation(func(ctx context.Context, org string) error {
				if m.fleet.Alive(node) {
					return nil // It has come back meanwhile.
				}
				return m.strand(ctx, org, node)
			})(ctx)
			if err != nil || !m.fleet.Remote() {
				return err
			}
			return m.forgetIfDeleted(ctx, node)
		})
	}
	return err
}

func (m *Manager) strand(ctx context.Context, org, node string) error {
	placed, err := m.store.PlacedOn(ctx, org, node)
	if err != nil {
		return err
	}
	sessions, err := m.store.Sessions(ctx, org, placed)
	var storageErr error
	for _, session := range sessions {
		if idle(session) && hasSandbox(session.GetState()) && session.GetNode() == node {
			// Redis may have lost a suspend. Storage that does not answer is asked only once.
			if storageErr == nil && m.fleet.Remote() {
				var redone bool
				if redone, storageErr = m.redoLostSuspend(ctx, session); redone {
					continue
				}
			}
			session.Record.Stranded = true
			err = errors.Join(err, m.fail(ctx, session, "node "+node+" stopped reporting"))
		}
	}
	return err
}

// Owns reports whether a node may run a session, whatever the generation.
func Owns(node string, session *store.Session) bool {
	return owns(node, session, session.GetGeneration()) || owns(node, session, session.Record.GetOperation().GetStart().GetGeneration())
}

// owns reports whether a node may run a session's sandbox of that generation.
func owns(node string, session *store.Session, generation uint64) bool {
	op := session.Record.GetOperation()
	if start := op.GetStart(); start.GetNode() == node && start.GetGeneration() == generation {
		return op.GetFailure() == ""
	}
	return session.GetNode() == node && session.GetGeneration() == generation && hasSandbox(cmp.Or(op.GetFrom(), session.GetState()))
}

// claim makes sure that no other sandbox runs a session that has none on record.
func (r *run) claim(ctx context.Context) error {
	session, start := r.session, r.op.GetStart()
	if hasSandbox(r.op.GetFrom()) || r.op.GetKind() == opCreate {
		return nil
	}
	if session.Record.GetStranded() {
		// A report is written before its sessions are read, and this operation was written
		// before the reports are. So either this sees it, or it thaws nothing.
		if _, err := r.fleet.Refresh(ctx); err != nil {
			return err
		}
		if !r.fleet.LeaseExpired(session.GetNode()) {
			return mayStillHave(session)
		}
		// The same holds for a report that could be written only in this organisation's shard.
		if leased, err := r.store.HasNodeLease(ctx, session.GetOrganisation(), session.GetNode()); leased || err != nil {
			return cmp.Or(err, mayStillHave(session))
		}
	}
	for {
		answer, err := r.peers.Ledger.ClaimGeneration(ctx, &snapshotterv1.ClaimGenerationRequest{
			Session: ledgerRef(session.GetOrganisation(), session.GetId()),
			Claim:   &snapshotterv1.Claim{Generation: start.GetGeneration(), Node: start.GetNode(), Claimant: r.op.GetRunId()},
		})
		if answer.GetRival() == nil {
			return rpc.Wrap(err, "claim the session in storage")
		}
		if adopted, err := r.outbid(ctx, answer.GetRival()); adopted || err != nil {
			return err
		}
	}
}

// outbid deals with a claim that the database does not know of, having lost it or given
// the operation to another scheduler. A restore goes on in that claim's sandbox, which may
// have newer work. Otherwise the sandbox is ended, and the start takes the next generation.
func (r *run) outbid(ctx context.Context, rival *snapshotterv1.Claim) (adopted bool, _ error) {
	session, start, org := r.session, r.op.GetStart(), r.session.GetOrganisation()
	// This fails if it is the rival who has the operation now.
	if err := r.commit(ctx, r.store.Begin(org)); err != nil {
		return false, err
	}
	slog.Warn("a generation was claimed before", "session", session.GetId(), "generation", rival.GetGeneration(), "node", rival.GetNode())
	node, ref := rival.GetNode(), &nodev1.SandboxRef{Organisation: org, SessionId: session.GetId(), Generation: rival.GetGeneration()}
	err := r.fleet.Call(ctx, node, func(client nodev1.SandboxServiceClient) error {
		_, err := client.GetSandbox(ctx, &nodev1.GetSandboxRequest{Ref: ref})
		return err
	})
	switch kind := r.op.GetKind(); {
	case err == nil && (kind == opRestore || kind == opRecover):
		described, _ := r.fleet.Get(node)
		noteNode(session, node)
		// The node answers a start of a sandbox that it has with that sandbox.
		start.Node, start.Isolation, start.Generation = node, described.GetIsolation(), ref.GetGeneration()
		session.Record.LastGeneration = max(session.Record.GetLastGeneration(), ref.GetGeneration())
		return true, r.commit(ctx, r.store.Begin(org))
	case err == nil:
		snapshot, err := r.endAndSnapshot(ctx, node, ref)
		if err != nil {
			return false, err
		}
		txn := r.store.Begin(org)
		keepAside(txn, session, snapshot)
		if err := r.commit(ctx, txn); err != nil {
			return false, err
		}
	case status.Code(err) != codes.NotFound && r.fleet.Alive(node):
		return false, err
	}
	if err := r.destroy(ctx, node, ref); err != nil && r.fleet.Alive(node) {
		return false, err
	}
	session.Record.LastGeneration = max(session.Record.GetLastGeneration(), ref.GetGeneration()) + 1
	start.Generation = session.Record.GetLastGeneration()
	return false, r.commit(ctx, r.store.Begin(org))
}
