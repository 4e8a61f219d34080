package lifecycle

import (
	"cmp"
	"context"
	"log/slog"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/state"
)

// claim makes sure that no other node runs a suspended or failed session. Redis alone cannot show
// that, because a failover can lose writes, so each start claims its generation in the bucket.
func (r *run) claim(ctx context.Context, adopt bool) error {
	if r.before.State != state.Suspended && r.before.State != state.Failed {
		return nil
	}
	if r.before.Stranded() {
		if err := r.checkOldNodeIsFenced(ctx); err != nil {
			return err
		}
	}
	session, start := r.session, r.op.GetStart()
	for {
		answer, err := r.BucketRecords.ClaimGeneration(ctx, &snapshotterv1.ClaimGenerationRequest{
			Session: snapshots.SessionRef(session.GetOrganisation(), session.GetId()),
			Claim:   &snapshotterv1.Claim{Generation: start.GetGeneration(), Node: start.GetNode(), Claimant: r.op.GetRunId()},
		})
		if answer.GetRival() == nil {
			return rpc.Wrap(err, "claim the session in storage")
		}
		if adopted, err := r.resolveConflict(ctx, answer.GetRival(), adopt); adopted || err != nil {
			return err
		}
	}
}

// checkOldNodeIsFenced fails unless the old node's lease has expired. A report is written before
// its sessions are read, and this operation was written before the reports are read here. So either
// this sees the report, or the report sees this operation and leaves the old sandbox frozen.
func (r *run) checkOldNodeIsFenced(ctx context.Context) error {
	if _, err := r.Fleet.Refresh(ctx); err != nil {
		return err
	}
	if !r.Fleet.LeaseExpired(r.old.node) {
		return errMayHaveWork(r.session)
	}
	// While the shard with the reports is down, a lease is written in the organisation's own shard instead.
	if leased, err := r.Store.HasNodeLease(ctx, r.session.GetOrganisation(), r.old.node); leased || err != nil {
		return cmp.Or(err, errMayHaveWork(r.session))
	}
	return nil
}

// resolveConflict handles a claim that this record does not know of. That claim's sandbox may have
// newer work, so it is adopted if adopt is set. Otherwise its disk is saved, it is destroyed, and
// the start takes the next generation.
func (r *run) resolveConflict(ctx context.Context, other *snapshotterv1.Claim, adopt bool) (adopted bool, _ error) {
	session, start := r.session, r.op.GetStart()
	// This write fails if the claim is of a scheduler that has taken the operation over.
	if err := r.write(ctx, r.newTxn()); err != nil {
		return false, err
	}
	node, ref := other.GetNode(), &nodev1.SandboxRef{Organisation: session.GetOrganisation(), SessionId: session.GetId(), Generation: other.GetGeneration()}
	slog.Warn("a generation was claimed before", "session", session.GetId(), "generation", ref.GetGeneration(), "node", node)
	err := r.Fleet.Call(ctx, node, func(client nodev1.SandboxServiceClient) error {
		_, err := client.GetSandbox(ctx, &nodev1.GetSandboxRequest{Ref: ref})
		return err
	})
	switch {
	case err == nil && adopt:
		described, _ := r.Fleet.Get(node)
		snapshots.AddHolder(session, node)
		// A node that is asked to start a sandbox which it already has just returns that sandbox.
		start.Node, start.Isolation, start.Generation = node, described.GetIsolation(), ref.GetGeneration()
		session.Record.LastGeneration = max(session.Record.GetLastGeneration(), ref.GetGeneration())
		return true, r.write(ctx, r.newTxn())
	case err == nil:
		snapshot, err := r.StopAndSnapshot(ctx, node, ref)
		if err != nil {
			return false, err
		}
		txn := r.newTxn()
		snapshots.AddDetached(txn, session, snapshot)
		if err := r.write(ctx, txn); err != nil {
			return false, err
		}
	case status.Code(err) != codes.NotFound && r.Fleet.Alive(node):
		return false, err
	}
	if err := r.Destroy(ctx, node, ref); err != nil && r.Fleet.Alive(node) {
		return false, err
	}
	session.Record.LastGeneration = max(session.Record.GetLastGeneration(), ref.GetGeneration()) + 1
	start.Generation = session.Record.GetLastGeneration()
	return false, r.write(ctx, r.newTxn())
}
