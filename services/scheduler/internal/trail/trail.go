// Package trail is how the scheduler writes to the audit log.
//
// The API records its calls by itself, and a handler only adds to that record, with
// Note. What happens outside a call is recorded with Add or Keep.
package trail

import (
	"cmp"
	"context"
	"crypto/rand"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/auditqueue"
	"github.com/coppice/coppice/internal/retry"
	"github.com/coppice/coppice/internal/rpc"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// patience covers a restart of the credentials service.
const patience = 3 * time.Second

// Recorder writes records, which are its own once it has been given them.
type Recorder struct {
	service credentialsv1.TrailServiceClient
	queue   *auditqueue.Queue
}

// New returns a recorder, to be closed.
func New(service credentialsv1.TrailServiceClient) *Recorder {
	return &Recorder{service: service, queue: auditqueue.New("scheduler", func(ctx context.Context, batch *credentialsv1.AuditRequest) (bool, error) {
		_, err := service.AddRecords(ctx, &credentialsv1.AddRecordsRequest{Batch: batch})
		return false, err
	})}
}

// Close makes a last, brief attempt to send what is queued.
func (r *Recorder) Close() { r.queue.Close() }

// Add queues a record for the next batch.
func (r *Recorder) Add(organisation string, record *coppicev1.AuditRecord) {
	r.queue.Add(organisation, record.GetCaller().GetKeyId()+"/"+record.GetSessionId(), record)
}

// Keep returns once a record, which it marks as administrative, is in the log.
func (r *Recorder) Keep(ctx context.Context, organisation string, record *coppicev1.AuditRecord) error {
	record.Time, record.Administrative = cmp.Or(record.GetTime(), timestamppb.Now()), true
	auditqueue.Bound(record)
	request := &credentialsv1.KeepRecordRequest{Id: rand.Text(), Organisation: organisation, Record: record}
	return rpc.Wrap(retry.WhileUnavailable(ctx, patience, func() error {
		_, err := r.service.KeepRecord(ctx, request)
		return err
	}), "write to the audit log")
}

// Draft is the record of a call in progress.
type Draft struct {
	mu     sync.Mutex
	record coppicev1.AuditRecord
}

type draftKey struct{}

// Begin returns a context in which Note adds to a new draft.
func Begin(ctx context.Context) (context.Context, *Draft) {
	draft := &Draft{}
	return context.WithValue(ctx, draftKey{}, draft), draft
}

// Note sets, in the record of the call in progress, the fields that are set in more: a
// policy's decision, an approval's id, the session that an approval was about.
func Note(ctx context.Context, more *coppicev1.AuditRecord) {
	if draft, ok := ctx.Value(draftKey{}).(*Draft); ok {
		draft.Note(more)
	}
}

// Note sets the fields that are set in more.
func (d *Draft) Note(more *coppicev1.AuditRecord) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if more.GetDecision() != nil {
		d.record.Decision = nil
	}
	proto.Merge(&d.record, more)
}

// Record returns a copy of what has been noted.
func (d *Draft) Record() *coppicev1.AuditRecord {
	d.mu.Lock()
	defer d.mu.Unlock()
	return proto.CloneOf(&d.record)
}
