package auditlog

import (
	"bytes"
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/symkey"
	"github.com/coppice/coppice/internal/testbed"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// capacity makes segments of 25.
const capacity = 100

var admin = &coppicev1.Caller{Role: coppicev1.Role_ROLE_ADMIN}

// memoryBucket is one organisation's archive.
type memoryBucket struct {
	mu                        sync.Mutex
	segments                  map[uint64][]byte
	unavailable, dropsReplies bool
	reads                     int
}

var errUnavailable = status.Error(codes.Unavailable, "unavailable")

func (b *memoryBucket) PutSegment(_ context.Context, req *snapshotterv1.PutSegmentRequest, _ ...grpc.CallOption) (*snapshotterv1.PutSegmentResponse, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case b.unavailable:
		return nil, errUnavailable
	case b.segments[req.GetNumber()] != nil:
		return nil, status.Error(codes.AlreadyExists, "taken")
	}
	if b.segments[req.GetNumber()] = req.GetData(); b.dropsReplies {
		return nil, errUnavailable
	}
	return &snapshotterv1.PutSegmentResponse{}, nil
}

func (b *memoryBucket) GetSegment(_ context.Context, req *snapshotterv1.GetSegmentRequest, _ ...grpc.CallOption) (*snapshotterv1.GetSegmentResponse, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch b.reads++; {
	case b.unavailable:
		return nil, errUnavailable
	case b.segments[req.GetNumber()] == nil:
		return nil, status.Error(codes.NotFound, "absent")
	}
	return &snapshotterv1.GetSegmentResponse{Data: b.segments[req.GetNumber()]}, nil
}

func (b *memoryBucket) FindLastSegment(context.Context, *snapshotterv1.FindLastSegmentRequest, ...grpc.CallOption) (*snapshotterv1.FindLastSegmentResponse, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.unavailable {
		return nil, errUnavailable
	}
	last := &snapshotterv1.FindLastSegmentResponse{}
	for number := range b.segments {
		last.Number = max(last.GetNumber(), number)
	}
	return last, nil
}

// fakeCredentials is a credentials service with one outbox.
type fakeCredentials struct {
	credentialsv1.RecordKeyServiceClient
	mu     sync.Mutex
	org    string
	outbox []uint32 // The ports of its records, which are also their ids.
	// failsAfter makes every read fail once this many have succeeded, unless it is zero.
	reads, failsAfter int
}

func (*fakeCredentials) GetAuditKey(context.Context, *credentialsv1.GetAuditKeyRequest, ...grpc.CallOption) (*credentialsv1.GetAuditKeyResponse, error) {
	return &credentialsv1.GetAuditKeyResponse{Key: bytes.Repeat([]byte{1}, symkey.Size)}, nil
}

func (c *fakeCredentials) ListOutboxes(context.Context, *credentialsv1.ListOutboxesRequest, ...grpc.CallOption) (*credentialsv1.ListOutboxesResponse, error) {
	return &credentialsv1.ListOutboxesResponse{Organisations: []string{c.org}}, nil
}

func (c *fakeCredentials) ReadOutbox(_ context.Context, req *credentialsv1.ReadOutboxRequest, _ ...grpc.CallOption) (*credentialsv1.ReadOutboxResponse, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.reads++; c.failsAfter > 0 && c.reads > c.failsAfter {
		return nil, errUnavailable
	}
	if len(c.outbox) > 0 && fmt.Sprint(c.outbox[0]) == req.GetAcknowledgedId() {
		c.outbox = c.outbox[1:]
	}
	if len(c.outbox) == 0 {
		return &credentialsv1.ReadOutboxResponse{}, nil
	}
	return &credentialsv1.ReadOutboxResponse{Id: fmt.Sprint(c.outbox[0]), Record: &coppicev1.AuditRecord{Port: c.outbox[0], Administrative: true}}, nil
}

// rig is one organisation's log, in a real Redis.
type rig struct {
	*testing.T
	*Log
	ctx         context.Context
	org         string
	bucket      *memoryBucket
	credentials *fakeCredentials
	added       uint32
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	db, err := database.Open(config.Redis{URL: testbed.Redis(t)})
	require.NoError(t, err)
	t.Cleanup(func() { db.Close() })
	return (&rig{Log: &Log{db: db}}).another(t, "acme")
}

// another is the log of another organisation, in the same deployment.
func (r *rig) another(t *testing.T, org string) *rig {
	other := &rig{T: t, Log: r.Log, ctx: t.Context(), org: org, bucket: &memoryBucket{segments: map[uint64][]byte{}}, credentials: &fakeCredentials{org: org}}
	other.Log = other.scheduler()
	return other
}

// scheduler is the same log in another scheduler.
func (r *rig) scheduler() *Log {
	return New(r.db, Peers{Keys: r.credentials, Outbox: r.credentials, Bucket: r.bucket}, config.Credentials{AuditRecords: capacity, AuditArchiveAfter: time.Hour})
}

// add appends records whose ports count up from 1.
func (r *rig) add(count int) (full bool) {
	r.Helper()
	batch := &gatewayv1.AddRecordsRequest{Organisation: r.org}
	for range count {
		r.added++
		batch.Records = append(batch.Records, &coppicev1.AuditRecord{Action: coppicev1.AuditAction_AUDIT_ACTION_REQUEST, Host: "api.test", Port: r.added})
	}
	full, err := r.Append(r.ctx, batch)
	require.NoError(r, err)
	return full
}

// fill leaves so many full segments in the archive, and ten records in Redis.
func (r *rig) fill(segments int) {
	for range segments {
		r.add(capacity / 4)
		require.NoError(r, r.archiveDue(r.ctx, r.org))
	}
	r.add(10)
}

// list reads every page, and calls between, if any, after each.
func (r *rig) list(req *coppicev1.ListAuditRecordsRequest, size int, between func()) (records []*coppicev1.AuditRecord) {
	r.Helper()
	for {
		page, err := r.List(r.ctx, r.org, admin, req, size)
		require.NoError(r, err)
		records = append(records, page.GetRecords()...)
		if req.PageToken = page.GetNextPageToken(); req.GetPageToken() == "" {
			return records
		}
		if between != nil {
			between()
		}
	}
}

func (r *rig) all() []*coppicev1.AuditRecord {
	return r.list(&coppicev1.ListAuditRecordsRequest{}, 1000, nil)
}

func (r *rig) verify(earlier string) *coppicev1.VerifyAuditLogResponse {
	r.Helper()
	result, err := r.Verify(r.ctx, r.org, earlier)
	require.NoError(r, err)
	return result
}

func (r *rig) get(name any) string {
	value, err := r.db.Redis.HGet(r.ctx, logKey(r.org), fmt.Sprint(name)).Result()
	require.NoError(r, err)
	return value
}

func (r *rig) set(name, value any) {
	require.NoError(r, r.db.Redis.HSet(r.ctx, logKey(r.org), fmt.Sprint(name), value).Err())
}

func (r *rig) remove(name any) {
	require.NoError(r, r.db.Redis.HDel(r.ctx, logKey(r.org), fmt.Sprint(name)).Err())
}

func (r *rig) inRedis() int64 { return r.db.Redis.HLen(r.ctx, logKey(r.org)).Val() - 2 }

func ports(records []*coppicev1.AuditRecord) (list []uint32) {
	for _, r := range records {
		list = append(list, r.GetPort())
	}
	return list
}

func upTo(last uint32) (list []uint32) {
	for i := range last {
		list = append(list, i+1)
	}
	return list
}
