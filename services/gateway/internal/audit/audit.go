// Package audit sends the gateway's records to the scheduler.
package audit

import (
	"context"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/auditqueue"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Log queues records and sends them in batches.
type Log struct{ queue *auditqueue.Queue }

// Start sends records until Close.
func Start(client gatewayv1.AuditLogServiceClient) *Log {
	return &Log{auditqueue.New("gateway", func(ctx context.Context, batch *gatewayv1.AddRecordsRequest) (bool, error) {
		response, err := client.AddRecords(ctx, batch)
		return response.GetFull(), err
	})}
}

// Close makes a last, brief attempt to send what is queued.
func (l *Log) Close() { l.queue.Close() }

// Add queues a session's record, and reports whether it can be expected to reach the log.
func (l *Log) Add(subject *credentialsv1.Subject, record *coppicev1.AuditRecord) bool {
	count(record)
	record.SessionId, record.Project, record.Time = subject.GetSessionId(), subject.GetProject(), timestamppb.Now()
	return l.queue.Add(subject.GetOrganisation(), subject.GetSessionId(), record)
}
