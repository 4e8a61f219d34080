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

// noted is what was last written for an organisation.
type noted struct {
	bytes uint64
	hour  int64
}

// WatchStorage copies the snapshotter's census into the account, until ctx ends.
func (b Book) WatchStorage(ctx context.Context, snapshotter snapshotterv1.SnapshotterServiceClient, interval time.Duration) {
	written := &sync.Map{} // From organisation to noted.
	for rpc.Sleep(ctx, interval) == nil {
		// A snapshotter that is away is complained of elsewhere.
		census, _ := snapshotter.GetCensus(ctx, &snapshotterv1.GetCensusRequest{})
		if census.GetTime() == nil {
			continue
		}
		if err := b.noteStored(ctx, census, written); err != nil && ctx.Err() == nil {
			slog.Warn("could not count stored bytes", "error", err)
		}
	}
}

func (b Book) noteStored(ctx context.Context, census *snapshotterv1.GetCensusResponse, written *sync.Map) error {
	orgs, err := b.Store.Organisations(ctx)
	return cmp.Or(err, perorg.Each(orgs, func(org string) error {
		now := noted{census.GetBytes()[org], time.Now().Truncate(time.Hour).Unix()}
		if last, _ := written.Load(org); last == now {
			return nil
		}
		err := b.Store.SetStored(ctx, org, now.bytes, census.GetTime().AsTime())
		if err == nil {
			written.Store(org, now)
		}
		return err
	}))
}
