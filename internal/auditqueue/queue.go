// Package auditqueue buffers audit records in a limited amount of memory, and sends them to the audit log
// in batches. It counts the records that it has to drop, so that the log can report a gap.
package auditqueue

import (
	"cmp"
	"context"
	"crypto/rand"
	"log/slog"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/rpc"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	maxQueued = 64 << 20
	// maxQueuedBySource keeps one busy guest or API key from filling the whole queue.
	maxQueuedBySource = 2 << 20
	// recordOverhead estimates a record's memory use beyond its encoded size.
	recordOverhead = 500

	// MaxBatch is the most records that are sent at once.
	MaxBatch     = 1000
	maxBatchSize = 1 << 20
	batchDelay   = 100 * time.Millisecond
	firstDelay   = batchDelay / 2
	retryDelay   = 200 * time.Millisecond
	sendTimeout  = 5 * time.Second
	closeTimeout = 2 * time.Second

	// MaxSilence is how long an organisation's queue stays idle before it sends its last batch.
	MaxSilence = 30 * time.Second
)

// Send delivers a batch, and reports whether the log lacked room for it.
type Send func(context.Context, *gatewayv1.AddRecordsRequest) (full bool, err error)

// Queue holds the unsent records of one process.
type Queue struct {
	name    string
	send    Send
	ctx     context.Context
	cancel  context.CancelFunc
	closing chan struct{}
	senders sync.WaitGroup

	mu        sync.Mutex
	attempted *sync.Cond // Signalled after each attempt to send.
	orgs      map[string]*orgQueue
	size      int
	bySource  map[string]int
	closed    bool
}

// orgQueue is one organisation's part of the queue. Each has its own sender, so that one organisation's
// failures delay no other.
type orgQueue struct {
	organisation, writer string
	wake                 chan struct{}

	batches       []*batch // Oldest first, excluding the batch that is being sent.
	failing, full bool
	lost          uint64
}

type batch struct {
	records  []*coppicev1.AuditRecord
	size     int
	bySource map[string]int
}

// New returns a queue. The service's name, such as "gateway", appears in the log's gap records.
func New(name string, send Send) *Queue {
	q := &Queue{name: name, send: send, closing: make(chan struct{}), orgs: map[string]*orgQueue{}, bySource: map[string]int{}}
	q.ctx, q.cancel = context.WithCancel(context.Background())
	q.attempted = sync.NewCond(&q.mu)
	return q
}

// Close makes a last, brief attempt to send what is queued.
func (q *Queue) Close() {
	q.mu.Lock()
	q.closed = true
	q.mu.Unlock()
	close(q.closing)
	defer time.AfterFunc(closeTimeout, q.cancel).Stop()
	q.senders.Wait()
}

// Add queues a record, and reports whether it can be expected to reach the log. If the source has used up
// its share of the queue and the log is working, Add blocks. A guest therefore cannot get a record dropped
// by flooding the queue.
func (q *Queue) Add(organisation, source string, record *coppicev1.AuditRecord) bool {
	record.Time = cmp.Or(record.GetTime(), timestamppb.Now())
	Bound(record)
	size, source := proto.Size(record)+recordOverhead, organisation+"/"+source
	q.mu.Lock()
	defer q.mu.Unlock()
	for !q.closed {
		o := q.orgQueue(organisation)
		if q.size+size <= maxQueued && q.bySource[source]+size <= maxQueuedBySource {
			o.add(source, record, size)
			q.size += size
			q.bySource[source] += size
			return !o.full
		}
		if o.failing || q.size+size > maxQueued {
			if o.lost++; o.lost == 1 {
				slog.Error("the audit queue is full: records are being dropped", "source", source)
			}
			return false
		}
		q.attempted.Wait()
	}
	return false
}

func (q *Queue) orgQueue(organisation string) *orgQueue {
	if q.orgs[organisation] == nil {
		o := &orgQueue{organisation: organisation, writer: q.name + " " + rand.Text(), wake: make(chan struct{}, 1)}
		q.orgs[organisation] = o
		q.senders.Go(func() { q.run(o) })
	}
	return q.orgs[organisation]
}

func (o *orgQueue) add(source string, record *coppicev1.AuditRecord, size int) {
	if last := len(o.batches) - 1; last < 0 || len(o.batches[last].records) == MaxBatch || o.batches[last].size+size > maxBatchSize {
		o.batches = append(o.batches, &batch{bySource: map[string]int{}})
	}
	b := o.batches[len(o.batches)-1]
	b.records, b.size = append(b.records, record), b.size+size
	b.bySource[source] += size
	select {
	case o.wake <- struct{}{}:
	default:
	}
}

// run sends an organisation's batches, until it has been idle for MaxSilence or the queue is closed.
func (q *Queue) run(o *orgQueue) {
	for idle := false; ; {
		request, b := q.nextBatch(o, idle)
		if request == nil {
			select {
			case <-o.wake:
				// Redis answers nobody while it syncs a batch, and the call that was just recorded is
				// still under way or has a successor. A new writer does not wait, since the log can
				// report its loss only after its first batch.
				select {
				case <-time.After(firstDelay):
				case <-q.closing:
				}
			case <-q.closing:
				idle = true
			case <-time.After(MaxSilence):
				idle = true
			}
			continue
		}
		if !q.deliver(o, request) {
			slog.Error("stopping with audit records that could not be delivered", "organisation", o.organisation)
			return
		}
		if idle = false; q.release(o, b, request.GetLast()) {
			return
		}
		if len(b.records) < MaxBatch/2 {
			_ = rpc.Sleep(q.ctx, batchDelay)
		}
	}
}

// nextBatch returns what to send next, if anything.
func (q *Queue) nextBatch(o *orgQueue, idle bool) (*gatewayv1.AddRecordsRequest, *batch) {
	q.mu.Lock()
	defer q.mu.Unlock()
	b := &batch{}
	if len(o.batches) > 0 {
		b, o.batches[0], o.batches, idle = o.batches[0], nil, o.batches[1:], false
	} else if !idle && (o.lost == 0 || o.failing) {
		return nil, nil
	}
	request := &gatewayv1.AddRecordsRequest{BatchId: rand.Text(), Organisation: o.organisation, Writer: o.writer, Records: b.records, Last: idle}
	if len(o.batches) == 0 { // Report the gap after the records that preceded it.
		request.Lost, o.lost = o.lost, 0
	}
	return request, b
}

// deliver retries a batch until the log accepts or rejects it. It returns false if the queue is closed
// first.
func (q *Queue) deliver(o *orgQueue, request *gatewayv1.AddRecordsRequest) bool {
	for {
		ctx, cancel := context.WithTimeout(q.ctx, sendTimeout)
		full, err := q.send(ctx, request)
		cancel()
		refused := status.Code(err) == codes.InvalidArgument || status.Code(err) == codes.PermissionDenied
		q.mu.Lock()
		if refused {
			slog.Error("audit records were refused", "records", len(request.GetRecords()), "error", err)
			o.lost += request.GetLost() + uint64(len(request.GetRecords()))
		} else if err != nil && !o.failing {
			slog.Warn("audit records cannot be delivered, and are waiting", "error", err)
		}
		o.failing, o.full = err != nil, full
		q.attempted.Broadcast()
		q.mu.Unlock()
		if err == nil || refused {
			return true
		}
		if rpc.Sleep(q.ctx, retryDelay) != nil {
			return false
		}
	}
}

// release frees a batch's space, and reports whether the organisation's sender should stop.
func (q *Queue) release(o *orgQueue, b *batch, last bool) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	defer q.attempted.Broadcast()
	q.size -= b.size
	for source, size := range b.bySource {
		if q.bySource[source] -= size; q.bySource[source] == 0 {
			delete(q.bySource, source)
		}
	}
	ended := last && len(o.batches) == 0
	if ended {
		delete(q.orgs, o.organisation)
	}
	return ended
}
