package lifecycle

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/coppice/coppice/internal/ids"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// destroyTimeout bounds the wait for a node that hangs.
const destroyTimeout = 30 * time.Second

// sandbox is one generation of a session on a node.
type sandbox struct {
	node string
	ref  *nodev1.SandboxRef
}

func currentSandbox(session *store.Session) sandbox {
	return sandbox{session.GetNode(), session.Sandbox()}
}

// newSandbox is the one that the session's operation starts.
func newSandbox(session *store.Session) sandbox {
	start, ref := session.Record.GetOperation().GetStart(), session.Sandbox()
	ref.Generation = start.GetGeneration()
	return sandbox{start.GetNode(), ref}
}

// Destroy destroys a sandbox that no record needs any more.
func (r *Runner) Destroy(ctx context.Context, node string, ref *nodev1.SandboxRef) error {
	return r.Fleet.Call(ctx, node, func(client nodev1.SandboxServiceClient) error {
		_, err := client.DestroySandbox(ctx, &nodev1.DestroySandboxRequest{Ref: ref})
		return err
	})
}

// destroyOrLog only logs a failure, because the reconciler destroys the sandbox when its node next reports it.
func (r *Runner) destroyOrLog(ctx context.Context, s sandbox) {
	ctx, cancel := context.WithTimeout(ctx, destroyTimeout)
	defer cancel()
	if err := r.Destroy(ctx, s.node, s.ref); err != nil {
		slog.WarnContext(ctx, "could not destroy a sandbox yet", "session", s.ref.GetSessionId(), "generation", s.ref.GetGeneration(), "error", err)
	}
}

// StopAndSnapshot stops a sandbox that its session no longer uses, and takes a snapshot of its disk.
func (r *Runner) StopAndSnapshot(ctx context.Context, node string, ref *nodev1.SandboxRef) (*recordv1.Snapshot, error) {
	snapshot := &recordv1.Snapshot{Node: node, Snapshot: &coppicev1.Snapshot{
		Id: ids.Snapshot.For(fmt.Sprint(node, ref.GetSessionId(), ref.GetGeneration())), SessionId: ref.GetSessionId(),
		Kind: coppicev1.SnapshotKind_SNAPSHOT_KIND_DISK, Cause: coppicev1.SnapshotCause_SNAPSHOT_CAUSE_CRASH, Durability: coppicev1.Durability_DURABILITY_LOCAL,
	}}
	return snapshot, r.Fleet.Call(ctx, node, func(client nodev1.SandboxServiceClient) error {
		taken, err := client.TakeSnapshot(ctx, &nodev1.TakeSnapshotRequest{Ref: ref, SnapshotId: snapshot.GetSnapshot().GetId(), StopFirst: true})
		snapshot.Info, snapshot.Snapshot.CreateTime = taken.GetInfo(), taken.GetInfo().GetTime()
		return err
	})
}
