// Package garbage has nodes and storage remove the snapshots that no record refers to any more.
package garbage

import (
	"cmp"
	"context"
	"log/slog"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/background"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const forksPerPage = 100

// Collector works through the queues of deleted snapshots.
type Collector struct {
	Store   *store.Store
	Fleet   *fleet.Fleet
	Jobs    *background.Jobs
	Runner  *lifecycle.Runner
	Storage snapshotterv1.SnapshotterServiceClient
}

// Collect starts a job for storage, and for each reachable node, that has garbage of an organisation.
func (c *Collector) Collect(ctx context.Context, org string) error {
	holders, err := c.Store.NodesWithGarbage(ctx, org, append(c.Fleet.LiveNodes(), store.InStorage))
	for _, node := range holders {
		c.Jobs.Start("remove snapshots of "+org+" from "+cmp.Or(node, "the storage"), background.LongJob, func(ctx context.Context) error {
			return c.Store.CollectGarbage(ctx, org, node, func(ref *nodev1.SnapshotRef) error { return c.remove(ctx, node, ref) })
		})
	}
	return err
}

func (c *Collector) remove(ctx context.Context, node string, ref *nodev1.SnapshotRef) error {
	if sessionDeleted := ref.GetSnapshotId() == ""; sessionDeleted && c.Fleet.Remote() {
		if err := c.protectForks(ctx, ref.GetOrganisation(), ref.GetSessionId()); err != nil {
			return err
		}
	}
	if node == store.InStorage {
		_, err := c.Storage.Delete(ctx, &snapshotterv1.DeleteRequest{Ref: snapshots.ImageRef(ref)})
		return err
	}
	// The node also removes them from storage, which only the control plane that owns the bucket may ask for.
	id, err := c.Store.ControlPlane(ctx)
	if err != nil {
		return err
	}
	return c.Fleet.Call(ctx, node, func(client nodev1.SandboxServiceClient) error {
		_, err := client.DeleteSnapshots(rpc.WithControlPlane(ctx, id), &nodev1.DeleteSnapshotsRequest{Snapshot: ref})
		return err
	})
}

// protectForks schedules an immediate upload for each fork of a deleted session that has no stored
// snapshot. Such a fork relied on its parent's snapshot in case its node was lost, and if it changes
// nothing it would never get a snapshot of its own.
func (c *Collector) protectForks(ctx context.Context, org, parent string) error {
	query := &coppicev1.ListSessionsRequest{ParentSessionId: parent}
	for {
		forks, next, err := c.Store.ListSessions(ctx, org, query, forksPerPage)
		for _, fork := range forks {
			if !state.HasSandbox(fork.GetState()) || fork.GetStoredSnapshotId() != "" || fork.GetSnapshotSchedule().GetUploadInterval().AsDuration() == 0 {
				continue
			}
			// One fork's failure must not keep the parent's data from being removed.
			if err := c.uploadNow(ctx, fork); err != nil && status.Code(err) != codes.NotFound {
				slog.Warn("could not save a fork whose parent was deleted", "session", fork.GetId(), "error", err)
			}
		}
		if query.PageToken = next; next == "" || err != nil {
			return err
		}
	}
}

// uploadNow makes a session's upload due, after taking a snapshot if it has none.
func (c *Collector) uploadNow(ctx context.Context, fork *coppicev1.Session) error {
	snapshot := func(full bool) error {
		_, _, err := c.Runner.Change(ctx, idempotency.NoKey(fork.GetOrganisation()), fork.GetId(), func(p *lifecycle.Plan, session *store.Session) error {
			if session.GetHeadSnapshotId() != "" || !state.HasSandbox(session.GetState()) {
				return nil
			}
			return p.Snapshot(session, lifecycle.Take{Full: full, Cause: coppicev1.SnapshotCause_SNAPSHOT_CAUSE_SCHEDULE})
		})
		return err
	}
	if fork.GetSnapshotSchedule().GetFullInterval().AsDuration() == 0 || snapshot(true) != nil {
		if err := snapshot(false); err != nil {
			return err
		}
	}
	_, err := c.Store.UpdateSession(ctx, fork.GetOrganisation(), fork.GetId(), func(_ *store.Txn, session *store.Session) error {
		session.Record.UploadTime = timestamppb.Now()
		return nil
	})
	return err
}
