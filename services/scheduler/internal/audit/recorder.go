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
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// writeTimeout is long enough for the credentials service, which has the log's key, to restart.
const writeTimeout = 3 * time.Second

// Appender appends to the audit log. See package auditlog.
type Appender interface {
	Append(context.Context, *gatewayv1.AddRecordsRequest) (full bool, err error)
	AppendAdministrative(ctx context.Context, organisation, id string, record *coppicev1.AuditRecord) error
}

// Recorder writes the scheduler's own records to the audit log. It takes ownership of each record.
type Recorder struct {
	log   Appender
	queue *auditqueue.Queue
}

// NewRecorder returns a Recorder, which the caller must close.
func NewRecorder(log Appender) *Recorder {
	return &Recorder{log: log, queue: auditqueue.New("scheduler", log.Append)}
}

// Close makes a last, brief attempt to send what is queued.
func (r *Recorder) Close() { r.queue.Close() }

// Enqueue adds a record to the next batch, without waiting.
func (r *Recorder) Enqueue(organisation string, record *coppicev1.AuditRecord) {
	r.queue.Add(organisation, record.GetCaller().GetKeyId()+"/"+record.GetSessionId(), record)
}

// Write marks a record as administrative, and returns once it is in the log.
func (r *Recorder) Write(ctx context.Context, organisation string, record *coppicev1.AuditRecord) error {
	record.Time = cmp.Or(record.GetTime(), timestamppb.Now())
	id := rand.Text()
	return rpc.Wrap(retry.WhileUnavailable(ctx, writeTimeout, func() error {
		return r.log.AppendAdministrative(ctx, organisation, id, record)
	}), "write to the audit log")
}
