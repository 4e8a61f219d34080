package audit

import (
	"context"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// fakeLog counts each batch once. While it is failing, it counts the batch but returns an error.
type fakeLog struct {
	gatewayv1.AuditLogServiceClient
	failing atomic.Bool
	seen    sync.Map
	records atomic.Int64
}

func (f *fakeLog) AddRecords(_ context.Context, r *gatewayv1.AddRecordsRequest, _ ...grpc.CallOption) (*gatewayv1.AddRecordsResponse, error) {
	if _, again := f.seen.LoadOrStore(r.GetBatchId(), true); !again && len(r.GetRecords()) <= 1000 {
		f.records.Add(int64(len(r.GetRecords())))
	}
	if f.failing.Load() {
		return nil, status.Error(codes.Unavailable, "unavailable")
	}
	return &gatewayv1.AddRecordsResponse{}, nil
}

func add(log *Log, session string) bool {
	return log.Add(&credentialsv1.Subject{Organisation: "o", SessionId: session}, &coppicev1.AuditRecord{Path: strings.Repeat("x", 100)})
}

func TestAFloodLosesNothing(t *testing.T) {
	var service fakeLog
	log := Start(&service)
	for range 20_000 {
		require.True(t, add(log, "busy"))
	}
	log.Close()
	assert.EqualValues(t, 20_000, service.records.Load())
}

func TestAnOutageFillsOnlyTheBusySessionsShare(t *testing.T) {
	var service fakeLog
	service.failing.Store(true)
	log := Start(&service)
	taken := 0
	for ; add(log, "busy"); taken++ {
		require.Less(t, taken, 20_000)
	}
	assert.True(t, add(log, "quiet"))
	service.failing.Store(false)
	log.Close()
	assert.EqualValues(t, taken+1, service.records.Load())
}
