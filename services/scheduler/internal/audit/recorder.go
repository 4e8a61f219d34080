package audit

import (
	"cmp"
	"context"
	"crypto/rand"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/auditqueue"
	"github.com/coppice/coppice/internal/retry"
	"github.com/coppice/coppice/internal/rpc"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// writeTimeout is long enough for the credentials service to restart.
const writeTimeout = 3 * time.Second

// Recorder sends records to the credentials service. It takes ownership of each record.
type Recorder struct {
	service credentialsv1.TrailServiceClient
	queue   *auditqueue.Queue
}

// NewRecorder returns a Recorder, which the caller must close.
func NewRecorder(service credentialsv1.TrailServiceClient) *Recorder {
	return &Recorder{service: service, queue: auditqueue.New("scheduler", func(ctx context.Context, batch *credentialsv1.AuditRequest) (bool, error) {
		_, err := service.AddRecords(ctx, &credentialsv1.AddRecordsRequest{Batch: batch})
		return false, err
	})}
}

// Close makes a last, brief attempt to send what is queued.
func (r *Recorder) Close() { r.queue.Close() }

// Enqueue adds a record to the next batch, without waiting.
func (r *Recorder) Enqueue(organisation string, record *coppicev1.AuditRecord) {
	r.queue.Add(organisation, record.GetCaller().GetKeyId()+"/"+record.GetSessionId(), record)
}

// Write marks a record as administrative, and returns once it is in the log.
func (r *Recorder) Write(ctx context.Context, organisation string, record *coppicev1.AuditRecord) error {
	record.Time, record.Administrative = cmp.Or(record.GetTime(), timestamppb.Now()), true
	auditqueue.Bound(record)
	request := &credentialsv1.KeepRecordRequest{Id: rand.Text(), Organisation: organisation, Record: record}
	return rpc.Wrap(retry.WhileUnavailable(ctx, writeTimeout, func() error {
		_, err := r.service.KeepRecord(ctx, request)
		return err
	}), "write to the audit log")
}
