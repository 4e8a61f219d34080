package audit

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestTheHostFilterTakesAWildcard(t *testing.T) {
	for filter, want := range map[string]bool{"API.a.test": true, "*.test": true, "*.A.test": true, "a.test": false, "*.api.a.test": false, "*.est": false} {
		assert.Equal(t, want, passes(&coppicev1.AuditRecord{Host: "api.a.test"}, &coppicev1.ListAuditRecordsRequest{Host: filter}), filter)
	}
}

func TestWhoSeesWhat(t *testing.T) {
	viewer := coppicev1.Role_ROLE_VIEWER
	own, others := &coppicev1.AuditRecord{SessionId: "a", Project: "web"}, &coppicev1.AuditRecord{SessionId: "b", Project: "app"}
	records := []*coppicev1.AuditRecord{own, {SessionId: "c", Project: "web"}, others, {}, {SessionId: "a", Project: "web", Administrative: true}}
	for caller, want := range map[*coppicev1.Caller][]bool{
		admin:                          {true, true, true, true, true},
		{Role: viewer}:                 {true, true, true, true, false},
		{Role: viewer, Project: "web"}: {true, true, false, false, false},
		{Role: viewer, SessionId: "a"}: {true, false, false, false, false},
	} {
		for i, r := range records {
			assert.Equal(t, want[i], sees(caller, r), "%v, record %d", caller, i)
		}
	}
}

func TestServicesWriteAndArchiveAtOnce(t *testing.T) {
	r := newRig(t)
	const services, each = 4, 60
	var group errgroup.Group
	for s := range services {
		log := r.service()
		log.capacity = 4 * services * each
		group.Go(func() error {
			for i := range each {
				err := log.Keep(r.ctx, r.org, "", &coppicev1.AuditRecord{Port: uint32(s*each + i + 1)})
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
	assert.ElementsMatch(t, upTo(services*each), ports(r.all()))
	result := r.verify("")
	assert.Empty(t, result.GetProblems())
	assert.EqualValues(t, services*each, result.GetRecords())
}

func TestPagesReadOnWhileRecordsMoveToTheArchive(t *testing.T) {
	base := newRig(t)
	for _, size := range []int{1, 7, 25, 1000} {
		for _, newestFirst := range []bool{false, true} {
			r := base.another(t, fmt.Sprint(size, newestFirst))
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

func TestASegmentWhoseWriterDiedIsTakenOver(t *testing.T) {
	r := newRig(t)
	r.add(10)
	r.bucket.losesAnswers = true
	require.Error(t, r.ArchiveAll(r.ctx))
	assert.Equal(t, upTo(10), ports(r.all()))
	r.bucket.losesAnswers = false
	r.add(5)
	require.NoError(t, r.service().ArchiveAll(r.ctx))
	assert.Len(t, r.bucket.segments, 2)
	assert.NotContains(t, string(r.bucket.segments[1]), "api.test")
	assert.Equal(t, upTo(15), ports(r.all()))
	assert.Empty(t, r.verify("").GetProblems())
}

func TestAFloodWithTheBucketAwayLeavesRoomForAdmins(t *testing.T) {
	r := newRig(t)
	r.bucket.away = true
	assert.False(t, r.add(80))
	assert.True(t, r.add(1000))
	keepAll := func(role coppicev1.Role) (kept int) {
		for ; ; kept++ {
			if err := r.Keep(r.ctx, r.org, "", &coppicev1.AuditRecord{Caller: &coppicev1.Caller{Role: role}}); err != nil {
				assert.Equal(t, codes.ResourceExhausted, status.Code(err))
				return kept
			}
		}
	}
	assert.Equal(t, 15, keepAll(coppicev1.Role_ROLE_DEVELOPER))
	assert.Equal(t, 5, keepAll(coppicev1.Role_ROLE_ADMIN))
	assert.EqualValues(t, capacity, r.inRedis())

	r.bucket.away = false
	require.NoError(t, r.takeTurn(r.ctx, r.org))
	result := r.verify("")
	assert.Empty(t, result.GetProblems())
	assert.EqualValues(t, capacity+1, result.GetRecords())
	require.Len(t, result.GetLatestGaps(), 1)
	assert.EqualValues(t, 1000, result.GetLatestGaps()[0].GetLostRecords())
}

func TestWritersLeaveGaps(t *testing.T) {
	r := newRig(t)
	for _, batch := range []*credentialsv1.AuditRequest{{Writer: "gateway 1", Lost: 7}, {Writer: "gateway 1", Last: true}, {Writer: "scheduler 2"}} {
		batch.Organisation = r.org
		_, err := r.Append(r.ctx, batch)
		require.NoError(t, err)
	}
	require.NoError(t, r.reportSilent(r.ctx, r.org, time.Now().Add(-time.Hour)))
	require.Len(t, r.all(), 1)
	for range 2 {
		require.NoError(t, r.reportSilent(r.ctx, r.org, time.Now().Add(time.Hour)))
	}
	gaps := r.all()
	require.Len(t, gaps, 2)
	assert.EqualValues(t, 7, gaps[0].GetLostRecords())
	assert.Contains(t, gaps[1].GetError(), "a scheduler was killed")
}
