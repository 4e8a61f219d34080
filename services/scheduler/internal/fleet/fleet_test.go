package fleet

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

var unitSize = &coppicev1.Size{Cpus: 1, MemoryBytes: 1, DiskBytes: 1}

// report has a node report that it has room for so many sandboxes of size one.
func report(t *testing.T, f *Fleet, id string, room uint32, change func(*nodev1.NodeStatus)) {
	limit := &coppicev1.Size{Cpus: room, MemoryBytes: uint64(room), DiskBytes: uint64(room)}
	described := &nodev1.NodeStatus{Address: "unix:/nowhere", VolumeId: "v", Node: &coppicev1.Node{Id: id, Capacity: unitSize, Limit: limit, ReportTime: timestamppb.Now()}}
	if change != nil {
		change(described)
	}
	require.NoError(t, f.update(described))
	t.Cleanup(f.nodes[id].markLost)
}

func placeAll(t *testing.T, f *Fleet, count int, need Requirements) (ids string) {
	for range count {
		chosen, err := f.Place(need)
		require.NoError(t, err)
		ids += chosen.GetId()
	}
	return ids
}

func TestPlacementPrefersWarmPoolsThenCachedTemplatesThenFreeCapacity(t *testing.T) {
	f := New(nil, time.Minute, nil)
	report(t, f, "a", 2, nil)
	report(t, f, "b", 2, nil)
	report(t, f, "t", 2, func(n *nodev1.NodeStatus) { n.Node.TemplateDigests = []string{"d"} })
	report(t, f, "w", 2, func(n *nodev1.NodeStatus) {
		n.Pools = []*nodev1.WarmPool{{TemplateDigest: "d", Size: unitSize, Count: 1}}
	})
	report(t, f, "x", 9, func(n *nodev1.NodeStatus) { n.Leaving = true })
	assert.Equal(t, "wttababw", placeAll(t, f, 8, Requirements{Size: unitSize, TemplateDigest: "d"}))

	_, err := f.Place(Requirements{Size: unitSize, Avoid: []string{"a"}})
	require.Equal(t, codes.ResourceExhausted, status.Code(err))
	assert.Positive(t, status.Convert(err).Details()[0].(*errdetails.RetryInfo).GetRetryDelay().AsDuration())
}

func TestForksPreferTheirSnapshotsNodeAndThenCompatibleNodes(t *testing.T) {
	f, key := New(nil, time.Minute, nil), map[string]string{"cpu": "x"}
	fits := func(n *nodev1.NodeStatus) { n.Node.Compatibility = key }
	report(t, f, "a", 9, nil)
	report(t, f, "b", 9, fits)
	report(t, f, "c", 2, fits)
	need := Requirements{Size: unitSize, Snapshot: &recordv1.Snapshot{Node: "c", Info: &nodev1.SnapshotInfo{Compatibility: key, VolumeId: "v"}}}
	assert.Equal(t, "ccbb", placeAll(t, f, 4, need))

	report(t, f, "c", 2, func(n *nodev1.NodeStatus) { n.VolumeId = "wiped" })
	_, err := f.Place(need)
	assert.ErrorContains(t, err, "lost its disk")
}

func TestForksPreferANodeThatHasTheirSnapshotWarm(t *testing.T) {
	f := New(nil, time.Minute, nil)
	report(t, f, "a", 9, nil)
	report(t, f, "w", 9, func(n *nodev1.NodeStatus) {
		n.Pools = []*nodev1.WarmPool{
			{Size: unitSize, Count: 9}, {Size: unitSize, Count: 9, Snapshot: &nodev1.SnapshotRef{SnapshotId: "other"}},
			{Size: unitSize, Count: 2, Snapshot: &nodev1.SnapshotRef{SnapshotId: "s"}},
		}
	})
	from := &recordv1.Snapshot{Node: "a", Snapshot: &coppicev1.Snapshot{Id: "s"}}
	assert.Equal(t, "wwaa", placeAll(t, f, 4, Requirements{Size: unitSize, Snapshot: from}))
}

func TestOnlyAFreshChallengeBringsALostNodeBack(t *testing.T) {
	f := New(nil, time.Minute, nil)
	assert.False(t, f.NeedsChallenge("a", time.Time{}), "a new node")
	report(t, f, "a", 1, nil)
	assert.False(t, f.NeedsChallenge("a", time.Time{}), "a live node")
	f.nodes["a"].markLost()
	assert.True(t, f.NeedsChallenge("a", time.Time{}))
	assert.True(t, f.NeedsChallenge("a", time.Now().Add(-time.Minute)))
	assert.False(t, f.NeedsChallenge("a", time.Now()))
}

func TestALeaseExpiresOnlyAfterAFullTimeoutSinceAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := New(nil, time.Minute, nil)
		pass := func(seconds int, writes, reports bool) {
			for range seconds {
				if time.Sleep(time.Second); writes {
					f.NoteDatabaseWrite()
				}
				if reports {
					f.noteActivity(&f.lastReport)
				}
			}
		}
		for _, away := range []struct{ writes, reports bool }{{false, false}, {true, false}} {
			pass(90, true, true)
			require.True(t, f.LeaseExpired("gone"))
			pass(10, away.writes, away.reports)
			pass(59, true, true)
			assert.False(t, f.LeaseExpired("gone"), away)
		}
	})
}
