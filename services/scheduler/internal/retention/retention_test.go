package retention

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	scheduled = coppicev1.SnapshotCause_SNAPSHOT_CAUSE_SCHEDULE
	noNeed    = nodev1.Pressure_PRESSURE_UNSPECIFIED
)

// simulation is a session's history under a clock of its own.
type simulation struct {
	History
	now    time.Time
	random *rand.Rand
	// uploads counts the snapshots that were stored, by whether they are full.
	uploads map[bool]int
}

func newSimulation() *simulation {
	return &simulation{now: time.Date(2030, 1, 1, 9, 3, 0, 0, time.UTC), random: rand.New(rand.NewPCG(5, 5)), uploads: map[bool]int{}}
}

func (s *simulation) take(full bool, cause coppicev1.SnapshotCause) *recordv1.Snapshot {
	snapshot := &coppicev1.Snapshot{Kind: coppicev1.SnapshotKind_SNAPSHOT_KIND_DISK, Cause: cause, CreateTime: timestamppb.New(s.now)}
	if full {
		snapshot.Kind = coppicev1.SnapshotKind_SNAPSHOT_KIND_FULL
	}
	s.History = slices.Insert(s.History, 0, &recordv1.Snapshot{Snapshot: snapshot})
	return s.History[0]
}

func (s *simulation) thin(pressure nodev1.Pressure) {
	expired := s.Expired(s.now, func(*recordv1.Snapshot) nodev1.Pressure { return pressure })
	s.History = slices.DeleteFunc(s.History, func(one *recordv1.Snapshot) bool { return slices.Contains(expired, one) })
}

// work has the default ticks come for a time, and tidies up at odd moments.
func (s *simulation) work(length time.Duration) {
	for end := s.now.Add(length); s.now.Before(end); {
		s.now = s.now.Add(10 * time.Second)
		s.take(s.now.Second() == 0, scheduled)
		if s.random.IntN(60) == 0 || !s.now.Before(end) {
			s.thin(noNeed)
			for _, due := range s.ToStore(s.now) {
				due.Snapshot.Durability = coppicev1.Durability_DURABILITY_STORED
				s.uploads[Full(due)]++
			}
		}
	}
}

// aged is the snapshots that are at least from and less than to old.
func (s *simulation) aged(from, to time.Duration) History {
	return slices.DeleteFunc(slices.Clone(s.History), func(one *recordv1.Snapshot) bool {
		age := s.now.Sub(Time(one))
		return age < from || age >= to
	})
}

func longestGap(history History) (longest time.Duration) {
	for i := range history[1:] {
		longest = max(longest, Time(history[i]).Sub(Time(history[i+1])))
	}
	return longest
}

func not(is func(*recordv1.Snapshot) bool) func(*recordv1.Snapshot) bool {
	return func(s *recordv1.Snapshot) bool { return !is(s) }
}

func TestAWeekOfHistoryDecays(t *testing.T) {
	s := newSimulation()
	named := s.take(false, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_REQUEST)
	s.work(8 * day)

	for _, span := range []struct {
		from, to, gap time.Duration
		count         int
	}{
		{0, time.Hour, 10 * time.Second, 360},
		{time.Hour, day, 10 * time.Minute, 138},
		{day, week, 2 * time.Hour, 72},
	} {
		kept := s.aged(span.from, span.to)
		t.Logf("%s to %s old: %d snapshots, at most %s apart", span.from, span.to, len(kept), longestGap(kept))
		assert.InDelta(t, span.count, len(kept), 1)
		assert.Equal(t, span.gap, longestGap(kept))
	}
	assert.Equal(t, History{named}, s.aged(week, 9*day))
	assert.False(t, slices.ContainsFunc(s.aged(time.Hour, week), not(Full)), "old points keep their memory")
	assert.False(t, slices.ContainsFunc(s.aged(time.Hour, 9*day), not(Stored)), "old points have left the node")
	assert.Len(t, slices.DeleteFunc(slices.DeleteFunc(s.aged(0, week), Stored), not(Full)), 2)
	assert.Equal(t, 1, s.uploads[false], "of the disk snapshots, only the named one lasts long enough to be stored")
}

func TestHowASessionWasLeftIsKeptForTheWeek(t *testing.T) {
	s := newSimulation()
	s.work(95 * time.Minute)
	left := s.History[0]
	s.now = s.now.Add(6 * day)
	s.work(time.Minute)
	assert.Equal(t, left, s.aged(day, week)[0])
}

func TestWhatACrashLeftIsKeptForADay(t *testing.T) {
	s := newSimulation()
	wreck := s.take(false, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_CRASH)
	s.work(23 * time.Hour)
	assert.True(t, slices.Contains(s.History, wreck))
	s.work(4 * time.Hour)
	assert.False(t, slices.Contains(s.History, wreck))
}

func TestPressureThinsAllButWhatIsAskedForOrInUse(t *testing.T) {
	s := newSimulation()
	s.work(2 * day)
	named, read := s.take(false, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_REQUEST), s.take(false, scheduled)
	s.work(30 * time.Minute)
	read.UseTime = timestamppb.New(s.now)

	s.thin(nodev1.Pressure_PRESSURE_HIGH)
	assert.InDelta(t, 12+6+12+2+2, len(s.History), 2)
	assert.NotEmpty(t, s.aged(day, week))

	s.thin(nodev1.Pressure_PRESSURE_CRITICAL)
	assert.Equal(t, History{read, named}, slices.DeleteFunc(slices.Clone(s.History), Stored))
}

func TestAFloodOfSnapshotsIsBounded(t *testing.T) {
	s := newSimulation()
	for range 3 * maxDense {
		s.now = s.now.Add(time.Second / 10)
		s.take(false, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_COMMAND)
	}
	newest := slices.Clone(s.History[:maxDense])
	s.thin(noNeed)
	require.Len(t, s.History, maxDense+1)
	assert.True(t, slices.Equal(newest, s.History[:maxDense]))
}

func TestHowASessionSleptIsKeptForAWeekAfterItWakes(t *testing.T) {
	s := newSimulation()
	asleep := s.take(true, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_SUSPEND)
	s.now = s.now.Add(30 * day)
	asleep.LeaveTime = timestamppb.New(s.now)
	for range 6 {
		s.now = s.now.Add(day)
		s.work(time.Minute)
	}
	assert.True(t, slices.Contains(s.History, asleep))
	s.now = s.now.Add(day)
	s.work(time.Minute)
	assert.False(t, slices.Contains(s.History, asleep))
}

func TestAFloodDoesNotDisplaceWhatACrashLeft(t *testing.T) {
	s := newSimulation()
	wreck := s.take(false, coppicev1.SnapshotCause_SNAPSHOT_CAUSE_CRASH)
	for range 2 * maxDense {
		s.now = s.now.Add(time.Second / 10)
		s.take(true, scheduled)
	}
	s.thin(noNeed)
	assert.True(t, slices.Contains(s.History, wreck))
}
