// Package auditqueue holds audit records in bounded memory, and sends them to the
// credentials service in batches. What it drops it counts, for the log to report.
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
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	maxQueued = 64 << 20
	// maxQueuedBySource keeps a busy guest or key from taking its neighbours' room.
	maxQueuedBySource = 2 << 20
	// recordOverhead is about what a record takes in memory beyond its encoding.
	recordOverhead = 500

	// MaxBatch is the most records that are sent at once.
	MaxBatch     = 1000
	maxBatchSize = 1 << 20
	linger       = 100 * time.Millisecond
	retryDelay   = 200 * time.Millisecond
	sendTimeout  = 5 * time.Second
	closeTimeout = 2 * time.Second

	// MaxSilence is how long an organisation's log goes without a batch before it gets the last.
	MaxSilence = 30 * time.Second
)

// Send delivers a batch, and reports whether the log lacked room for it.
type Send func(context.Context, *credentialsv1.AuditRequest) (full bool, err error)

// Queue is the records of one process.
type Queue struct {
	name    string
	send    Send
	ctx     context.Context
	abandon context.CancelFunc
	closing chan struct{}
	senders sync.WaitGroup

	mu        sync.Mutex
	attempted *sync.Cond // Signalled after each attempt to send.
	lines     map[string]*line
	size      int
	bySource  map[string]int
	closed    bool
}

// line is an organisation's part of the queue. Its trouble holds up no other's.
type line struct {
	organisation, writer string
	wake                 chan struct{}

	batches       []*batch // Oldest first, without the one on its way.
	failing, full bool
	lost          uint64
}

type batch struct {
	records  []*coppicev1.AuditRecord
	size     int
	bySource map[string]int
}

// New returns a queue, which the log knows by a name such as "gateway".
func New(name string, send Send) *Queue {
	q := &Queue{name: name, send: send, closing: make(chan struct{}), lines: map[string]*line{}, bySource: map[string]int{}}
	q.ctx, q.abandon = context.WithCancel(context.Background())
	q.attempted = sync.NewCond(&q.mu)
	return q
}

// Close makes a last, brief attempt to send what is queued.
func (q *Queue) Close() {
	q.mu.Lock()
	q.closed = true
	q.mu.Unlock()
	close(q.closing)
	defer time.AfterFunc(closeTimeout, q.abandon).Stop()
	q.senders.Wait()
}

// Add queues a record, and reports whether it can be expected to reach the log. While
// the log takes records, a source that has used up its share waits, so that it cannot
// hide one in a flood.
func (q *Queue) Add(organisation, source string, record *coppicev1.AuditRecord) bool {
	record.Time = cmp.Or(record.GetTime(), timestamppb.Now())
	Bound(record)
	size, source := proto.Size(record)+recordOverhead, organisation+"/"+source
	q.mu.Lock()
	defer q.mu.Unlock()
	for !q.closed {
		l := q.line(organisation)
		if q.size+size <= maxQueued && q.bySource[source]+size <= maxQueuedBySource {
			l.add(source, record, size)
			q.size += size
			q.bySource[source] += size
			return !l.full
		}
		if l.failing || q.size+size > maxQueued {
			if l.lost++; l.lost == 1 {
				slog.Error("the audit queue is full: records are being dropped", "source", source)
			}
			return false
		}
		q.attempted.Wait()
	}
	return false
}

func (q *Queue) line(organisation string) *line {
	if q.lines[organisation] == nil {
		l := &line{organisation: organisation, writer: q.name + " " + rand.Text(), wake: make(chan struct{}, 1)}
		q.lines[organisation] = l
		q.senders.Go(func() { q.run(l) })
	}
	return q.lines[organisation]
}

func (l *line) add(source string, record *coppicev1.AuditRecord, size int) {
	if last := len(l.batches) - 1; last < 0 || len(l.batches[last].records) == MaxBatch || l.batches[last].size+size > maxBatchSize {
		l.batches = append(l.batches, &batch{bySource: map[string]int{}})
	}
	b := l.batches[len(l.batches)-1]
	b.records, b.size = append(b.records, record), b.size+size
	b.bySource[source] += size
	select {
	case l.wake <- struct{}{}:
	default:
	}
}

// run sends a line's batches, until it has been idle for long or the queue is closed.
func (q *Queue) run(l *line) {
	for idle := false; ; {
		request, b := q.take(l, idle)
		if request == nil {
			select {
			case <-l.wake:
			case <-q.closing:
				idle = true
			case <-time.After(MaxSilence):
				idle = true
			}
			continue
		}
		if !q.deliver(l, request) {
			slog.Error("stopping with audit records that could not be kept", "organisation", l.organisation)
			return
		}
		if idle = false; q.release(l, b, request.GetLast()) {
			return
		}
		if len(b.records) < MaxBatch/2 {
			_ = rpc.Sleep(q.ctx, linger)
		}
	}
}

// take returns what to send next, if anything.
func (q *Queue) take(l *line, idle bool) (*credentialsv1.AuditRequest, *batch) {
	q.mu.Lock()
	defer q.mu.Unlock()
	b := &batch{}
	if len(l.batches) > 0 {
		b, l.batches[0], l.batches, idle = l.batches[0], nil, l.batches[1:], false
	} else if !idle && (l.lost == 0 || l.failing) {
		return nil, nil
	}
	request := &credentialsv1.AuditRequest{BatchId: rand.Text(), Organisation: l.organisation, Writer: l.writer, Records: b.records, Last: idle}
	if len(l.batches) == 0 { // The gap follows all that was queued before it.
		request.Lost, l.lost = l.lost, 0
	}
	return request, b
}

// deliver sends a batch until it is kept or refused, and reports false if it gave up.
func (q *Queue) deliver(l *line, request *credentialsv1.AuditRequest) bool {
	for {
		ctx, cancel := context.WithTimeout(q.ctx, sendTimeout)
		full, err := q.send(ctx, request)
		cancel()
		refused := status.Code(err) == codes.InvalidArgument || status.Code(err) == codes.PermissionDenied
		q.mu.Lock()
		if refused {
			slog.Error("audit records were refused", "records", len(request.GetRecords()), "error", err)
			l.lost += request.GetLost() + uint64(len(request.GetRecords()))
		} else if err != nil && !l.failing {
			slog.Warn("audit records are waiting for the credentials service", "error", err)
		}
		l.failing, l.full = err != nil, full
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

// release frees a batch's room, and reports whether the line has ended with it.
func (q *Queue) release(l *line, b *batch, last bool) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	defer q.attempted.Broadcast()
	q.size -= b.size
	for source, size := range b.bySource {
		if q.bySource[source] -= size; q.bySource[source] == 0 {
			delete(q.bySource, source)
		}
	}
	ended := last && len(l.batches) == 0
	if ended {
		delete(q.lines, l.organisation)
	}
	return ended
}
