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
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// keeper keeps each batch once, but while it is failing does not say so.
type keeper struct {
	credentialsv1.GrantServiceClient
	failing atomic.Bool
	seen    sync.Map
	records atomic.Int64
}

func (k *keeper) Audit(_ context.Context, r *credentialsv1.AuditRequest, _ ...grpc.CallOption) (*credentialsv1.AuditResponse, error) {
	if _, again := k.seen.LoadOrStore(r.GetBatchId(), true); !again && len(r.GetRecords()) <= 1000 {
		k.records.Add(int64(len(r.GetRecords())))
	}
	if k.failing.Load() {
		return nil, status.Error(codes.Unavailable, "away")
	}
	return &credentialsv1.AuditResponse{}, nil
}

func add(log *Log, session string) bool {
	return log.Add(&credentialsv1.Subject{Organisation: "o", SessionId: session}, &coppicev1.AuditRecord{Path: strings.Repeat("x", 100)})
}

func TestAFloodLosesNothing(t *testing.T) {
	var service keeper
	log := Start(&service)
	for range 20_000 {
		require.True(t, add(log, "busy"))
	}
	log.Close()
	assert.EqualValues(t, 20_000, service.records.Load())
}

func TestAnOutageFillsOnlyTheBusySessionsShare(t *testing.T) {
	var service keeper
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
