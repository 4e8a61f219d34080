package usage

import (
	"cmp"
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/coppice/coppice/internal/rpc"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/scheduler/internal/perorg"
)

// storedSample is what was last written for an organisation.
type storedSample struct {
	bytes uint64
	hour  int64
}

// WatchStorage periodically copies the snapshotter's count of stored bytes into the usage, until
// ctx ends.
func (tr Tracker) WatchStorage(ctx context.Context, snapshotter snapshotterv1.SnapshotterServiceClient, interval time.Duration) {
	written := &sync.Map{} // From organisation to storedSample.
	for rpc.Sleep(ctx, interval) == nil {
		// An unreachable snapshotter is logged elsewhere.
		census, _ := snapshotter.GetCensus(ctx, &snapshotterv1.GetCensusRequest{})
		if census.GetTime() == nil {
			continue
		}
		if err := tr.recordStored(ctx, census, written); err != nil && ctx.Err() == nil {
			slog.Warn("could not count stored bytes", "error", err)
		}
	}
}

func (tr Tracker) recordStored(ctx context.Context, census *snapshotterv1.GetCensusResponse, written *sync.Map) error {
	orgs, err := tr.Store.Organisations(ctx)
	return cmp.Or(err, perorg.Each(orgs, func(org string) error {
		now := storedSample{census.GetBytes()[org], time.Now().Truncate(time.Hour).Unix()}
		if last, _ := written.Load(org); last == now {
			return nil
		}
		err := tr.Store.SetStored(ctx, org, now.bytes, census.GetTime().AsTime())
		if err == nil {
			written.Store(org, now)
		}
		return err
	}))
}
