package store

import (
	"context"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/record"
	"github.com/coppice/coppice/internal/workqueue"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
)

// Queues lists the organisations that have each kind of background work. They are caches, which
// can lag behind Redis: use them to find work, never to conclude that a record does not exist.
type Queues struct {
	// Operations has the organisations with an operation in progress.
	Operations *workqueue.Queue
	// Leases has those with a leased session.
	Leases *workqueue.Queue
	// Sessions has those with sessions that DueSessionIDs will list, by the earliest time.
	Sessions *workqueue.Queue
	// Templates has those with templates that DueTemplates will list, by the earliest time.
	Templates *workqueue.Queue
	// BucketRecords has those with a stale record in the bucket.
	BucketRecords *workqueue.Queue
	// Erasures has the deleted organisations whose erasure is not complete.
	Erasures *workqueue.Queue

	// Sandboxes has, by node, the organisations with a session that is placed or stranded there.
	Sandboxes *NodeIndex
	// Garbage has, by node or InStorage, the organisations with snapshots to remove there.
	Garbage *NodeIndex
}

func newQueues(w *workqueue.Watcher) Queues {
	return Queues{
		Operations:    w.Queue(workqueue.Exists("pending")),
		Leases:        w.Queue(workqueue.Exists("leased")),
		Sessions:      w.Queue(workqueue.FirstScore("due")),
		Templates:     w.Queue(workqueue.FirstScore(templatesDue)),
		BucketRecords: w.Queue(workqueue.Exists("unfiled")),
		Erasures:      w.Queue(probeErasure),
		Sandboxes:     newNodeIndex(w, placedList, strandedList),
		Garbage:       newNodeIndex(w, garbageList),
	}
}

func probeErasure(ctx context.Context, pipe redis.Pipeliner, org string) func() time.Time {
	data := pipe.HGet(ctx, database.OrgKey(org, "organisation"), "record")
	return func() time.Time {
		r := &recordv1.Organisation{}
		return workqueue.NowIf(record.Unmarshal([]byte(data.Val()), r) == nil && r.GetDeleted() && !r.GetErased())
	}
}
