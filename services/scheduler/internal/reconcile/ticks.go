package reconcile

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// ReportTicks records a node's batch of ticks, with at most one write for each organisation. A tick
// that the response does not mention stays on the node, which reports it again.
func (r *Reconciler) ReportTicks(ctx context.Context, req *nodev1.ReportTicksRequest) *nodev1.ReportTicksResponse {
	batches := map[string]*tickBatch{}
	for _, sandbox := range req.GetSandboxes() {
		org := sandbox.GetRef().GetOrganisation()
		if batches[org] == nil {
			batches[org] = &tickBatch{Reconciler: r, node: req.GetNode(), org: org, serials: map[string]uint64{}}
		}
		batches[org].sandboxes = append(batches[org].sandboxes, sandbox)
	}
	var mu sync.Mutex
	var writes sync.WaitGroup
	all := &nodev1.ReportTicksResponse{}
	for org, batch := range batches {
		writes.Go(func() {
			// An unreachable Redis shard must not hold up the other organisations' ticks.
			ctx, cancel := rpc.WithStepTimeout(ctx, recordTimeout)
			defer cancel()
			response, err := batch.record(ctx)
			for errors.Is(err, store.ErrConflict) {
				response, err = batch.record(ctx)
			}
			if err != nil {
				slog.WarnContext(ctx, "could not record a node's ticks yet", "node", batch.node, "organisation", org, "error", err)
				return
			}
			mu.Lock()
			defer mu.Unlock()
			all.RecordedIds, all.RejectedIds = append(all.RecordedIds, response.GetRecordedIds()...), append(all.RejectedIds, response.GetRejectedIds()...)
		})
	}
	writes.Wait()
	return all
}

// tickBatch is one organisation's part of a batch.
type tickBatch struct {
	*Reconciler
	node, org string
	sandboxes []*nodev1.SandboxTicks
	// serials has the serial of each session as it was first read. After a conflict, the sessions that
	// have changed wait for the next batch, so that a busy one cannot keep the others from being written.
	serials map[string]uint64
}

// record makes one attempt at recording the ticks.
func (b *tickBatch) record(ctx context.Context) (*nodev1.ReportTicksResponse, error) {
	var sessionIDs []string
	for _, sandbox := range b.sandboxes {
		sessionIDs = append(sessionIDs, sandbox.GetRef().GetSessionId())
	}
	sessions, err := b.Store.Sessions(ctx, b.org, sessionIDs)
	if err != nil {
		return nil, err
	}
	// Under a revoked key, only the revocation's own suspends add snapshots.
	revoked := b.CheckKeyRevoked(b.org) != nil
	response, added := &nodev1.ReportTicksResponse{}, map[*store.Session][]*nodev1.Tick{}
	for _, sandbox := range b.sandboxes {
		ref := sandbox.GetRef()
		session := sessions[ref.GetSessionId()]
		for _, tick := range sandbox.GetTicks() {
			id := ids.Tick(ref.GetSessionId(), ref.GetGeneration(), tick.GetSequence())
			switch {
			case session == nil:
				response.RejectedIds = append(response.RejectedIds, id)
			case snapshots.TickRecorded(session, ref.GetGeneration(), tick):
				response.RecordedIds = append(response.RecordedIds, id)
			case revoked || b.mustWait(session, ref):
			case state.OwnsGeneration(b.node, session, ref.GetGeneration()):
				response.RecordedIds, added[session] = append(response.RecordedIds, id), append(added[session], tick)
			default:
				// The session has left that sandbox. The operation that did so may have recorded the tick.
				if snapshot, err := b.Store.SnapshotIfExists(ctx, session, id); err != nil {
					return nil, err
				} else if snapshot != nil {
					response.RecordedIds = append(response.RecordedIds, id)
				} else {
					response.RejectedIds = append(response.RejectedIds, id)
				}
			}
		}
	}
	return response, b.write(ctx, added)
}

// mustWait reports whether it is too early to say if a sandbox's ticks belong in the session's history.
func (b *tickBatch) mustWait(session *store.Session, ref *nodev1.SandboxRef) bool {
	if _, ok := b.serials[session.GetId()]; !ok {
		b.serials[session.GetId()] = session.Record.GetSerial()
	}
	// A stranded session either goes on in that sandbox, or has its disk salvaged, or starts elsewhere.
	stranded := state.Of(session).Stranded() && session.GetGeneration() == ref.GetGeneration()
	return stranded || !session.Idle() || session.Record.GetSerial() != b.serials[session.GetId()]
}

func (b *tickBatch) write(ctx context.Context, added map[*store.Session][]*nodev1.Tick) error {
	if len(added) == 0 {
		return nil
	}
	heads, err := b.Store.Heads(ctx, slices.Collect(maps.Keys(added)))
	if err != nil {
		return err
	}
	txn := b.Store.Begin(b.org)
	for session, ticks := range added {
		snapshots.AddTicks(txn, session, heads[session.GetId()], ticks)
		txn.PutSession(session)
	}
	if err := txn.Commit(ctx); err != nil {
		return err
	}
	for _, ticks := range added {
		lifecycle.MeasureTicks(ticks)
	}
	return nil
}

// diskIsSaved reports whether the session's history holds the disk of a sandbox that it has left.
func (r *Reconciler) diskIsSaved(ctx context.Context, session *store.Session, sandbox *nodev1.Sandbox) (bool, error) {
	if sandbox.GetSavedByTickId() == "" {
		return sandbox.GetSaved(), nil
	}
	tick, err := r.Store.SnapshotIfExists(ctx, session, sandbox.GetSavedByTickId())
	return tick != nil, err
}
