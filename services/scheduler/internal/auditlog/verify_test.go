package auditlog

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/record"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func (r *rig) moveHead(to uint64) {
	head := &recordv1.AuditHead{}
	require.NoError(r, record.Unmarshal([]byte(r.get(headField)), head))
	head.Sequence, head.Carry = to, decodeEntry([]byte(r.get(to))).GetLink()
	data, err := record.Marshal(head)
	require.NoError(r, err)
	r.set(headField, data)
}

func TestTamperingIsFoundAndStaysEvident(t *testing.T) {
	base := newRig(t)
	other := base.another(t, "stranger")
	other.fill(3)
	// Each log has three segments, and the records 76 to 85 in Redis.
	for i, c := range []struct {
		want   string
		tamper func(*rig)
	}{
		{"record 80 was changed", func(r *rig) { r.set(80, strings.Replace(r.get(80), "api.test", "bad.test", 1)) }},
		{"record 80 is damaged", func(r *rig) { r.set(80, "nonsense") }},
		{"record 80 is missing", func(r *rig) { r.remove(80) }},
		{"record 85 is missing", func(r *rig) { r.remove(85) }},
		{"records 80 to 81 was not written in that place", func(r *rig) {
			first := r.get(80)
			r.set(80, r.get(81))
			r.set(81, first)
		}},
		{"records 81 to 86 was not written in that place", func(r *rig) {
			for sequence := 86; sequence > 80; sequence-- {
				r.set(sequence, r.get(sequence-1))
			}
			r.moveHead(86)
		}},
		{"80.* changed or inserted", func(r *rig) { r.set(80, other.get(80)) }},
		{"did not end at record 84|record 85 was changed or inserted", func(r *rig) {
			r.remove(85)
			r.moveHead(84)
		}},
		{"1 entries outside the chain", func(r *rig) { r.set(1000, r.get(80)) }},
		{"segment 2 of the archive is missing", func(r *rig) { delete(r.bucket.segments, 2) }},
		{"segment 3 of the archive is missing", func(r *rig) { delete(r.bucket.segments, 3) }},
		{"segment 2 of the archive was changed", func(r *rig) { r.bucket.segments[2] = r.bucket.segments[1] }},
		{"segment 2 of the archive was changed", func(r *rig) { r.bucket.segments[2] = other.bucket.segments[2] }},
		{"segment 2 of the archive was changed", func(r *rig) { r.bucket.segments[2][40] ^= 1 }},
		{"segment 4 of the archive was changed", func(r *rig) { r.bucket.segments[4] = r.bucket.segments[3] }},
		{"ends at record 110|goes back to 76", func(r *rig) {
			old := r.db.Redis.HGetAll(r.ctx, logKey(r.org)).Val()
			r.add(25)
			require.NoError(r, r.ArchiveAll(r.ctx))
			r.db.Redis.Del(r.ctx, logKey(r.org))
			r.db.Redis.HSet(r.ctx, logKey(r.org), old)
		}},
	} {
		t.Run(c.want, func(t *testing.T) {
			base.db.Redis.Del(t.Context(), organisationsKey)
			r := base.another(t, fmt.Sprint("org", i))
			r.fill(3)
			require.Empty(t, r.verify("").GetProblems())
			c.tamper(r)
			assert.Regexp(t, c.want, strings.Join(r.verify("").GetProblems(), "\n"))

			r.add(1)
			require.NoError(t, r.ArchiveAll(r.ctx))
			assert.Regexp(t, c.want, strings.Join(r.verify("").GetProblems(), "\n"))
			assert.Contains(t, ports(r.all()), r.added, "the log goes on")
		})
	}
}

func TestOnlyAnEarlierHeadDetectsARolledBackLog(t *testing.T) {
	r := newRig(t)
	r.fill(1)
	first, old := r.verify("").GetHead(), r.db.Redis.HGetAll(r.ctx, logKey(r.org)).Val()
	r.add(5)
	second := r.verify(first)
	require.Empty(t, second.GetProblems())

	r.db.Redis.Del(r.ctx, logKey(r.org))
	r.db.Redis.HSet(r.ctx, logKey(r.org), old)
	for range 2 {
		assert.Empty(t, r.verify(first).GetProblems())
		assert.Regexp(t, "no longer holds the earlier head", r.verify(second.GetHead()).GetProblems())
		r.add(9)
	}
	for _, head := range []string{"7", "0:" + strings.Repeat("0", 64), first[:20], first + "x"} {
		_, err := r.Verify(r.ctx, r.org, head)
		assert.Equal(t, codes.InvalidArgument, status.Code(err), head)
	}
}

func TestALogThatRedisLostContinuesFromItsArchive(t *testing.T) {
	r := newRig(t)
	r.fill(2)
	require.NoError(t, r.ArchiveAll(r.ctx))
	archived := r.verify("").GetHead()
	r.add(3)

	r.db.Redis.Del(r.ctx, logKey(r.org))
	r.bucket.unavailable = true
	require.Equal(t, codes.Unavailable, status.Code(r.AppendAdministrative(r.ctx, r.org, "", &coppicev1.AuditRecord{})), "it must not begin again at 1")
	r.bucket.unavailable = false
	r.db.Redis.FlushAll(r.ctx)
	r.Log = r.scheduler()
	r.add(1)

	result := r.verify(archived)
	assert.Empty(t, result.GetProblems())
	require.Len(t, result.GetLatestGaps(), 1)
	assert.Contains(t, result.GetLatestGaps()[0].GetError(), "followed record 60")
	assert.Equal(t, append(upTo(60), 0, 64), ports(r.all()))
}
