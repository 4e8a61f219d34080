package auditlog

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/types/known/timestamppb"

	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestTheHostFilterTakesAWildcard(t *testing.T) {
	for filter, want := range map[string]bool{"API.a.test": true, "*.test": true, "*.A.test": true, "a.test": false, "*.api.a.test": false, "*.est": false} {
		assert.Equal(t, want, matchesFilter(&coppicev1.AuditRecord{Host: "api.a.test"}, &coppicev1.ListAuditRecordsRequest{Host: filter}), filter)
	}
}

func TestRecordVisibilityByCaller(t *testing.T) {
	viewer := coppicev1.Role_ROLE_VIEWER
	local, others := &coppicev1.AuditRecord{SessionId: "a", Project: "web"}, &coppicev1.AuditRecord{SessionId: "b", Project: "app"}
	records := []*coppicev1.AuditRecord{local, {SessionId: "c", Project: "web"}, others, {}, {SessionId: "a", Project: "web", Administrative: true}}
	for caller, want := range map[*coppicev1.Caller][]bool{
		admin:                          {true, true, true, true, true},
		{Role: viewer}:                 {true, true, true, true, false},
		{Role: viewer, Project: "web"}: {true, true, false, false, false},
		{Role: viewer, SessionId: "a"}: {true, false, false, false, false},
	} {
		for i, r := range records {
			assert.Equal(t, want[i], visibleTo(caller, r), "%v, record %d", caller, i)
		}
	}
}

func TestConcurrentSchedulersAppendAndArchive(t *testing.T) {
	r := newRig(t)
	const schedulers, each = 4, 60
	var group errgroup.Group
	for s := range schedulers {
		log := r.scheduler()
		log.capacity = 4 * schedulers * each
		group.Go(func() error {
			for i := range each {
				err := log.AppendAdministrative(r.ctx, r.org, "", &coppicev1.AuditRecord{Port: uint32(s*each + i + 1)})
				if err == nil && i%5 == 0 {
					err = log.ArchiveAll(r.ctx)
				}
				if err == nil && i%20 == 0 {
					var result *coppicev1.VerifyAuditLogResponse
					result, err = log.Verify(r.ctx, r.org, "")
					assert.Empty(t, result.GetProblems())
				}
				if err != nil {
					return err
				}
			}
			return nil
		})
	}
	require.NoError(t, group.Wait())
	assert.ElementsMatch(t, upTo(schedulers*each), ports(r.all()))
	result := r.verify("")
	assert.Empty(t, result.GetProblems())
	assert.EqualValues(t, schedulers*each, result.GetRecords())
}

func TestPagingWhileRecordsAreArchived(t *testing.T) {
	base := newRig(t)
	for _, size := range []int{1, 7, 25, 1000} {
		for _, newestFirst := range []bool{false, true} {
			r := base.another(t, fmt.Sprint(size, "-", newestFirst))
			r.fill(2)
			r.add(60)
			want, pages := upTo(r.added), 0
			if newestFirst {
				slices.Reverse(want)
			}
			assert.Equal(t, want, ports(r.list(&coppicev1.ListAuditRecordsRequest{NewestFirst: newestFirst}, size, func() {
				// Oldest first, the walk has reached Redis by then.
				if pages++; newestFirst || pages*size > 55 {
					require.NoError(t, r.ArchiveAll(r.ctx))
				}
			})), r.org)
			require.NoError(t, r.ArchiveAll(r.ctx))
			assert.Zero(t, r.inRedis())
			base.db.Redis.SRem(r.ctx, organisationsKey, r.org)
		}
	}
}

func TestAPageReadsLittleOfALongArchive(t *testing.T) {
	r := newRig(t)
	r.fill(128)
	reads := func(req *coppicev1.ListAuditRecordsRequest) int {
		r.bucket.reads = 0
		_, err := r.List(r.ctx, r.org, admin, req, 30)
		require.NoError(t, err)
		return r.bucket.reads
	}
	assert.Equal(t, 1, reads(&coppicev1.ListAuditRecordsRequest{NewestFirst: true}))
	assert.Equal(t, 2, reads(&coppicev1.ListAuditRecordsRequest{}))
	assert.LessOrEqual(t, reads(&coppicev1.ListAuditRecordsRequest{Host: "absent.test"}), maxReads)
	assert.Zero(t, reads(&coppicev1.ListAuditRecordsRequest{StartTime: timestamppb.New(time.Now().Add(time.Hour))}))

	middle := r.all()[2000].GetTime()
	r.bucket.reads = 0
	segment, err := r.seek(r.ctx, r.org, middle.AsTime(), true)
	require.NoError(t, err)
	assert.True(t, 1 < segment && segment <= 81, segment)
	assert.LessOrEqual(t, r.bucket.reads, 8)
	assert.Equal(t, upTo(r.added)[2000:], ports(r.list(&coppicev1.ListAuditRecordsRequest{StartTime: middle}, 1000, nil)))
	assert.Len(t, r.list(&coppicev1.ListAuditRecordsRequest{EndTime: middle, NewestFirst: true}, 1000, nil), 2000)
}

func TestASegmentIsAdoptedAfterItsWriterDied(t *testing.T) {
	r := newRig(t)
	r.add(10)
	r.bucket.dropsReplies = true
	require.Error(t, r.ArchiveAll(r.ctx))
	assert.Equal(t, upTo(10), ports(r.all()))
	r.bucket.dropsReplies = false
	r.add(5)
	require.NoError(t, r.scheduler().ArchiveAll(r.ctx))
	assert.Len(t, r.bucket.segments, 2)
	assert.NotContains(t, string(r.bucket.segments[1]), "api.test")
	assert.Equal(t, upTo(15), ports(r.all()))
	assert.Empty(t, r.verify("").GetProblems())
}

func TestAFloodDuringABucketOutageLeavesRoomForAdmins(t *testing.T) {
	r := newRig(t)
	r.bucket.unavailable = true
	assert.False(t, r.add(80))
	assert.True(t, r.add(1000))
	appendUntilFull := func(role coppicev1.Role) (count int) {
		for ; ; count++ {
			if err := r.AppendAdministrative(r.ctx, r.org, "", &coppicev1.AuditRecord{Caller: &coppicev1.Caller{Role: role}}); err != nil {
				assert.Equal(t, codes.ResourceExhausted, status.Code(err))
				return count
			}
		}
	}
	assert.Equal(t, 15, appendUntilFull(coppicev1.Role_ROLE_DEVELOPER))
	assert.Equal(t, 5, appendUntilFull(coppicev1.Role_ROLE_ADMIN))
	assert.EqualValues(t, capacity, r.inRedis())

	r.bucket.unavailable = false
	require.NoError(t, r.archiveDue(r.ctx, r.org))
	result := r.verify("")
	assert.Empty(t, result.GetProblems())
	assert.EqualValues(t, capacity+1, result.GetRecords())
	require.Len(t, result.GetLatestGaps(), 1)
	assert.EqualValues(t, 1000, result.GetLatestGaps()[0].GetLostRecords())
}

func TestLostRecordsAndSilentWritersLeaveGaps(t *testing.T) {
	r := newRig(t)
	for _, batch := range []*gatewayv1.AddRecordsRequest{{Writer: "gateway 1", Lost: 7}, {Writer: "gateway 1", Last: true}, {Writer: "scheduler 2"}} {
		batch.Organisation = r.org
		_, err := r.Append(r.ctx, batch)
		require.NoError(t, err)
	}
	require.NoError(t, r.reportSilentWriters(r.ctx, r.org, time.Now().Add(-time.Hour)))
	require.Len(t, r.all(), 1)
	for range 2 {
		require.NoError(t, r.reportSilentWriters(r.ctx, r.org, time.Now().Add(time.Hour)))
	}
	gaps := r.all()
	require.Len(t, gaps, 2)
	assert.EqualValues(t, 7, gaps[0].GetLostRecords())
	assert.Contains(t, gaps[1].GetError(), "a scheduler was killed")
}

func TestAGatewaysBatchIsBoundedFilteredAndAppendedOnce(t *testing.T) {
	r := newRig(t)
	r.capacity = 2000
	gateway, start := GatewayServer{Log: r.Log}, time.Now().Truncate(time.Second).Add(-time.Hour)
	batch := &gatewayv1.AddRecordsRequest{Organisation: r.org, BatchId: "one"}
	for i := range 1000 {
		batch.Records = append(batch.Records, &coppicev1.AuditRecord{
			Time: timestamppb.New(start.Add(time.Duration(i) * time.Second)), Port: uint32(i + 1),
			SessionId: fmt.Sprint("s", i%10), Host: fmt.Sprint("h", i%4), Secrets: []string{fmt.Sprint("K", i%5)},
			Action: coppicev1.AuditAction_AUDIT_ACTION_REQUEST, Decision: &coppicev1.Decision{Verdict: coppicev1.Verdict(1 + i%2)},
		})
	}
	batch.Records[0].Path = "/" + strings.Repeat("é", 50_000)
	for range 2 {
		_, err := gateway.AddRecords(r.ctx, batch)
		require.NoError(t, err)
	}

	all := r.list(&coppicev1.ListAuditRecordsRequest{}, 70, nil)
	require.Equal(t, upTo(1000), ports(all))
	require.Less(t, len(all[0].GetPath()), 600)
	for filter, count := range map[string]int{
		`session: "s3"`: 100, `host: "H1"`: 250, `secret: "K2"`: 200, `verdict: VERDICT_DENY`: 500, `session: "s3" host: "h1"`: 50,
		fmt.Sprintf(`start_time {seconds: %d}`, start.Unix()+900): 100,
	} {
		req := &coppicev1.ListAuditRecordsRequest{}
		require.NoError(t, prototext.Unmarshal([]byte(filter), req))
		require.Len(t, r.list(req, 100, nil), count, filter)
	}
	_, err := r.List(r.ctx, r.org, admin, &coppicev1.ListAuditRecordsRequest{PageToken: "+"}, 100)
	require.Equal(t, codes.InvalidArgument, status.Code(err))

	batch.BatchId = "two"
	response, err := gateway.AddRecords(r.ctx, batch)
	require.NoError(t, err)
	require.True(t, response.GetFull())
	require.Len(t, r.all(), 1600)
}

func TestAGatewayCannotForgeTheRecordOfACall(t *testing.T) {
	r, request := newRig(t), coppicev1.AuditAction_AUDIT_ACTION_REQUEST
	for _, batch := range []*gatewayv1.AddRecordsRequest{
		{Organisation: r.org, Records: []*coppicev1.AuditRecord{{Action: coppicev1.AuditAction_AUDIT_ACTION_CALL}}},
		{Organisation: r.org, Records: []*coppicev1.AuditRecord{{Action: request, Caller: &coppicev1.Caller{}}}},
		{Organisation: r.org, Records: []*coppicev1.AuditRecord{{Action: request, Administrative: true}}},
		{Organisation: "a}b", Records: []*coppicev1.AuditRecord{{Action: request}}},
	} {
		_, err := GatewayServer{Log: r.Log}.AddRecords(r.ctx, batch)
		assert.Equal(t, codes.InvalidArgument, status.Code(err), "%v", batch)
	}
}
