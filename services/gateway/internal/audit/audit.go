// Package audit queues the gateway's records, in bounded memory, and sends them to
// the credentials service in batches.
package audit

import (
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
	// maxQueuedBySession keeps a busy guest from taking its neighbours' room.
	maxQueuedBySession = 2 << 20
	// recordOverhead is about what a record takes in memory beyond its encoding.
	recordOverhead = 400

	maxBatchRecords = 1000
	maxBatchSize    = 1 << 20
	linger          = 20 * time.Millisecond
	retryDelay      = 200 * time.Millisecond
	sendTimeout     = 5 * time.Second
	closeTimeout    = 2 * time.Second
)

// Log is the queue.
type Log struct {
	client credentialsv1.GrantServiceClient
	wake   chan struct{}
	stop   context.CancelFunc
	done   chan struct{}

	mu        sync.Mutex
	batches   []*batch          // Oldest first. The first may be on its way.
	open      map[string]*batch // By organisation, the batch that still takes records.
	size      int
	bySession map[string]int
	failing   bool
	dropped   int
	attempted chan struct{} // Closed and replaced after each attempt to send.
}

type batch struct {
	request   *credentialsv1.AuditRequest
	size      int
	bySession map[string]int
}

// Start sends records until Close.
func Start(client credentialsv1.GrantServiceClient) *Log {
	ctx, stop := context.WithCancel(context.Background())
	l := &Log{
		client: client, wake: make(chan struct{}, 1), stop: stop, done: make(chan struct{}),
		open: map[string]*batch{}, bySession: map[string]int{}, attempted: make(chan struct{}),
	}
	go l.run(ctx)
	return l
}

// Close makes a last, brief attempt to send what is queued.
func (l *Log) Close() {
	l.stop()
	<-l.done
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	if !l.flush(ctx) {
		slog.Error("stopping with audit records that could not be kept")
	}
}

// Add queues a record, and reports whether it did. It waits for room while the
// credentials service takes records, so a guest cannot hide one in a flood.
func (l *Log) Add(subject *credentialsv1.Subject, record *coppicev1.AuditRecord) bool {
	record.SessionId, record.Time = subject.GetSessionId(), timestamppb.Now()
	size := proto.Size(record) + recordOverhead
	l.mu.Lock()
	defer l.mu.Unlock()
	for l.size+size > maxQueued || l.bySession[record.SessionId]+size > maxQueuedBySession {
		if l.failing {
			if l.dropped++; l.dropped == 1 {
				slog.Error("the audit queue is full: records are being dropped, and secrets refused", "session", record.SessionId)
			}
			return false
		}
		attempted := l.attempted
		l.mu.Unlock()
		<-attempted
		l.mu.Lock()
	}

	organisation := subject.GetOrganisation()
	b := l.open[organisation]
	if b == nil || len(b.request.Records) == maxBatchRecords || b.size+size > maxBatchSize {
		b = &batch{request: &credentialsv1.AuditRequest{BatchId: rand.Text(), Organisation: organisation}, bySession: map[string]int{}}
		l.open[organisation], l.batches = b, append(l.batches, b)
	}
	b.request.Records = append(b.request.Records, record)
	b.size, l.size = b.size+size, l.size+size
	b.bySession[record.SessionId] += size
	l.bySession[record.SessionId] += size
	select {
	case l.wake <- struct{}{}:
	default:
	}
	return true
}

func (l *Log) run(ctx context.Context) {
	defer close(l.done)
	for {
		select {
		case <-ctx.Done():
			return
		case <-l.wake:
		}
		for delay := linger; rpc.Sleep(ctx, delay) == nil && !l.flush(ctx); {
			delay = retryDelay
		}
	}
}

// flush sends the batches that are queued now, and reports whether all went.
func (l *Log) flush(ctx context.Context) bool {
	l.mu.Lock()
	batches := l.batches
	clear(l.open) // A batch that is sent again under its id must be the same.
	l.mu.Unlock()
	for _, b := range batches {
		ctx, cancel := context.WithTimeout(ctx, sendTimeout)
		_, err := l.client.Audit(ctx, b.request)
		cancel()
		if code := status.Code(err); code == codes.InvalidArgument || code == codes.PermissionDenied {
			slog.Error("audit records were refused", "records", len(b.request.Records), "error", err)
			err = nil
		}
		l.settle(b, err)
		if err != nil {
			return false
		}
	}
	return true
}

// settle notes how the attempt to send the first batch went.
func (l *Log) settle(b *batch, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	close(l.attempted)
	l.attempted = make(chan struct{})
	if err != nil && !l.failing {
		slog.Warn("audit records are waiting for the credentials service", "error", err)
	}
	if l.failing = err != nil; l.failing {
		return
	}
	if l.dropped > 0 {
		slog.Error("audit records were dropped while the credentials service was away", "records", l.dropped)
		l.dropped = 0
	}
	l.batches[0] = nil
	l.batches = l.batches[1:]
	l.size -= b.size
	for session, size := range b.bySession {
		if l.bySession[session] -= size; l.bySession[session] == 0 {
			delete(l.bySession, session)
		}
	}
}
