package usage

import (
	"context"
	"log/slog"
	"time"

	"github.com/coppice/coppice/internal/rpc"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/scheduler/internal/perorg"
)

// WatchStorage periodically copies the snapshotter's count of stored bytes into the usage, until
// ctx ends.
func (tr Tracker) WatchStorage(ctx context.Context, snapshotter snapshotterv1.SnapshotterServiceClient, interval time.Duration) {
	for rpc.Sleep(ctx, interval) == nil {
		// An unreachable snapshotter is logged elsewhere.
		counted, _ := snapshotter.GetStoredBytes(ctx, &snapshotterv1.GetStoredBytesRequest{})
		if counted.GetTime() == nil {
			continue
		}
		if err := tr.recordStored(ctx, counted); err != nil && ctx.Err() == nil {
			slog.Warn("could not count stored bytes", "error", err)
		}
	}
}

// recordStored writes the counts that differ from the recorded ones.
func (tr Tracker) recordStored(ctx context.Context, counted *snapshotterv1.GetStoredBytesResponse) error {
	var changed []string
	for org, total := range tr.totals.All() {
		if counted.GetBytes()[org] != total.Usage.GetStoredBytes() {
			changed = append(changed, org)
		}
	}
	return perorg.Each(changed, func(org string) error {
		return tr.store.SetStored(ctx, org, counted.GetBytes()[org], counted.GetTime().AsTime(), time.Now())
	})
}
