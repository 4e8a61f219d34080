package usage

import (
	"context"
	"log/slog"
	"time"

	"github.com/coppice/coppice/internal/rpc"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
)

// noted is what was last written for an organisation.
type noted struct {
	bytes uint64
	hour  int64
}

// WatchStorage copies the snapshotter's census into the account, until ctx ends.
func (b Book) WatchStorage(ctx context.Context, snapshotter snapshotterv1.SnapshotterServiceClient, interval time.Duration) {
	written := map[string]noted{}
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

func (b Book) noteStored(ctx context.Context, census *snapshotterv1.GetCensusResponse, written map[string]noted) error {
	orgs, err := b.Store.Organisations(ctx)
	for _, org := range orgs {
		now := noted{census.GetBytes()[org], time.Now().Truncate(time.Hour).Unix()}
		if written[org] == now {
			continue
		}
		if err := b.Store.SetStored(ctx, org, now.bytes, census.GetTime().AsTime()); err != nil {
			return err
		}
		written[org] = now
	}
	return err
}
