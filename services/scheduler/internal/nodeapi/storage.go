package nodeapi

import (
	"context"
	"log/slog"
	"time"

	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
)

const (
	// describeInterval must be well below the ten seconds for which a takeover of the storage waits
	// for the current owner to answer.
	describeInterval = 3 * time.Second
	// describeRetry is short, since a snapshotter that has just started may refuse this control plane.
	describeRetry = 500 * time.Millisecond
)

// WatchStorage keeps track of which storage the nodes must use, and of whether this control plane
// still owns it, until ctx ends.
func (b *Backend) WatchStorage(ctx context.Context, snapshotter snapshotterv1.SnapshotterServiceClient) {
	var logged string
	for wait := time.Duration(0); rpc.Sleep(ctx, wait) == nil; {
		described, err := snapshotter.Describe(ctx, &snapshotterv1.DescribeRequest{})
		problem := status.Convert(err).Message()
		if wait = describeRetry; err == nil {
			wait = describeInterval
			b.storageID.Store(&described.StorageId)
			b.Fleet.SetLockedOut(false)
		} else if problem == rpc.ForeignStorage {
			b.Fleet.SetLockedOut(true)
		}
		if problem != "" && problem != logged && ctx.Err() == nil {
			slog.Warn("could not use the storage", "error", problem)
		}
		logged = problem
	}
}
