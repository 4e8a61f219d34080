package nodestore

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/record"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
)

// reportWriteInterval is the least time between two writes of nodes' reports. Redis answers nobody
// while it syncs a write, and a large fleet would keep it syncing all the time.
const reportWriteInterval = 100 * time.Millisecond

type reportBatcher struct {
	mu        sync.Mutex
	waiting   *reportBatch
	lastWrite time.Time
}

type reportBatch struct {
	byNode  map[string]any
	written chan struct{}
	err     error
}

// PutReport writes a node's report, in one batch with the others that arrive at about the same time.
func (s *Store) PutReport(ctx context.Context, node *nodev1.NodeStatus) error {
	data, err := record.Marshal(&recordv1.Node{Status: node})
	if err != nil {
		return err
	}
	s.reports.mu.Lock()
	if s.reports.waiting == nil {
		s.reports.waiting = &reportBatch{byNode: map[string]any{}, written: make(chan struct{})}
		time.AfterFunc(time.Until(s.reports.lastWrite.Add(reportWriteInterval)), func() { s.writeReports(context.WithoutCancel(ctx)) })
	}
	batch := s.reports.waiting
	batch.byNode[node.GetNode().GetId()] = data
	s.reports.mu.Unlock()

	select {
	case <-batch.written:
		return batch.err
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
}

func (s *Store) writeReports(ctx context.Context) {
	s.reports.mu.Lock()
	batch := s.reports.waiting
	s.reports.waiting, s.reports.lastWrite = nil, time.Now()
	s.reports.mu.Unlock()

	defer close(batch.written)
	batch.err = database.Retry(ctx, func() error { return s.db.Redis.HSet(ctx, nodesKey, batch.byNode).Err() })
}
