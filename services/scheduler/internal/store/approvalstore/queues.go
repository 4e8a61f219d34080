package approvalstore

import (
	"context"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/record"
	"github.com/coppice/coppice/internal/workqueue"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store/timeindex"
)

// Queues lists the organisations that have background work on approvals.
type Queues struct {
	// Open has the organisations with an open approval.
	Open *workqueue.Queue
	// Messages has those with messages for their webhook, by the time of the next attempt.
	Messages *workqueue.Queue
	// Old has those with approvals, by the time at which the oldest may be removed.
	Old *workqueue.Queue
	// Webhooks has those with a webhook.
	Webhooks *workqueue.Queue
}

// NewQueues adds the queues to the store's watcher. An approval is old once it has been kept
// for keptFor, or is not among the newest maxKept.
func (s Store) NewQueues(keptFor time.Duration, maxKept int64) Queues {
	w := s.Watcher()
	return Queues{
		Open:     w.Queue(probeInbox),
		Messages: w.Queue(workqueue.FirstScore("posts-due")),
		Old:      w.Queue(probeOld(keptFor, maxKept)),
		Webhooks: w.Queue(probeWebhook),
	}
}

func probeInbox(ctx context.Context, pipe redis.Pipeliner, org string) func() time.Time {
	data := pipe.HGet(ctx, database.OrgKey(org, "approval-inbox"), "record")
	return func() time.Time {
		inbox := &recordv1.Inbox{}
		return workqueue.NowIf(record.Unmarshal([]byte(data.Val()), inbox) == nil && len(inbox.GetEntries()) > 0)
	}
}

func probeWebhook(ctx context.Context, pipe redis.Pipeliner, org string) func() time.Time {
	data := pipe.HGet(ctx, database.OrgKey(org, "approval-settings"), "record")
	return func() time.Time {
		r := &recordv1.ApprovalSettings{}
		return workqueue.NowIf(record.Unmarshal([]byte(data.Val()), r) == nil && r.GetSettings().GetWebhook() != nil)
	}
}

func probeOld(keptFor time.Duration, maxKept int64) workqueue.Probe {
	return func(ctx context.Context, pipe redis.Pipeliner, org string) func() time.Time {
		key := database.OrgKey(org, "approval-order")
		count, oldest := pipe.ZCard(ctx, key), pipe.ZRange(ctx, key, 0, 0)
		return func() time.Time {
			if count.Val() > maxKept || len(oldest.Val()) == 0 {
				return workqueue.NowIf(count.Val() > maxKept)
			}
			return timeindex.Time(oldest.Val()[0]).Add(keptFor)
		}
	}
}
