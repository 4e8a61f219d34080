package autosnapshot

import (
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

func unreachable([]string) (*nodev1.ReportTicksResponse, error) {
	return nil, status.Error(codes.Unavailable, "no scheduler")
}

func busy([]string) (*nodev1.ReportTicksResponse, error) { return &nodev1.ReportTicksResponse{}, nil }

func reject(snapshotIDs []string) (*nodev1.ReportTicksResponse, error) {
	return &nodev1.ReportTicksResponse{RejectedIds: snapshotIDs}, nil
}

// leaveUnreported has the sandbox take two ticks that no scheduler hears of, and then no more.
func (s *simulation) leaveUnreported(b *fakeSandbox) (snapshotIDs []string) {
	s.reply, b.fullEvery = unreachable, 0
	for len(s.snapshots) < 2 {
		s.sleep(time.Second)
	}
	b.diskUnchanged, s.batches = true, nil
	return slices.Collect(maps.Keys(s.snapshots))
}

func TestTicksAreReportedOnceAndInBatches(t *testing.T) {
	simulate(t, 100, func(t *testing.T, s *simulation, _ *fakeSandbox) {
		s.sleep(30 * time.Second)
		for _, b := range s.sandboxes {
			b.diskUnchanged, b.memoryUnchanged = true, true
		}
		s.sleep(time.Minute)
		assert.InDelta(t, 300, len(s.snapshots), 10)
		assert.ElementsMatch(t, slices.Collect(maps.Keys(s.snapshots)), snapshotIDs(s.batches...))
		assert.LessOrEqual(t, len(s.batches), 32)
		assert.Empty(t, s.outboxFiles())
	})
}

func TestTicksStopWhileNoSchedulerRecordsThem(t *testing.T) {
	for _, reply := range []func([]string) (*nodev1.ReportTicksResponse, error){unreachable, busy} {
		simulate(t, 1, func(t *testing.T, s *simulation, b *fakeSandbox) {
			s.reply = reply
			s.sleep(time.Hour)
			require.Len(t, s.snapshots, maxUnreported)

			waiting := slices.Collect(maps.Keys(s.snapshots))
			s.reply, s.batches = record, nil
			s.sleep(reportEvery + maxRetryDelay + time.Second)
			assert.ElementsMatch(t, waiting, snapshotIDs(s.batches[0]))
			assert.Greater(t, len(b.all), maxUnreported, "ticks resume")
		})
	}
}

func TestUnreportedTicksSurviveARestartAndTheirSandbox(t *testing.T) {
	simulate(t, 1, func(t *testing.T, s *simulation, b *fakeSandbox) {
		taken := s.leaveUnreported(b)
		s.stop()
		clear(s.sandboxes)
		require.NoError(t, os.WriteFile(filepath.Join(s.dir, "stray"), nil, 0o600))
		s.reply, s.batches = record, nil
		s.start()
		s.sleep(time.Minute)

		require.Len(t, s.batches, 1)
		assert.ElementsMatch(t, taken, snapshotIDs(s.batches...))
		reported := s.batches[0].GetSandboxes()[0]
		assert.Equal(t, keyOf(b.ref), keyOf(reported.GetRef()))
		for i, tick := range reported.GetTicks() {
			assert.WithinDuration(t, b.all[i], tick.GetInfo().GetTime().AsTime(), 0)
		}
		assert.Len(t, s.snapshots, 2)
		assert.Len(t, s.outboxFiles(), 1)
	})
}

// That is the case if the node died while taking it, or if its session was deleted.
func TestTickWithoutASnapshotIsNotReported(t *testing.T) {
	simulate(t, 1, func(t *testing.T, s *simulation, b *fakeSandbox) {
		s.leaveUnreported(b)
		s.stop()
		clear(s.snapshots)
		s.batches = nil
		s.start()
		s.sleep(time.Minute)
		assert.Empty(t, s.batches)
		assert.Empty(t, s.outboxFiles())
	})
}

func TestRejectedTicksAreRemoved(t *testing.T) {
	simulate(t, 1, func(t *testing.T, s *simulation, b *fakeSandbox) {
		s.leaveUnreported(b)
		s.reply, s.discardErr = reject, errors.New("the volume is read-only")
		s.sleep(time.Minute)
		assert.Len(t, s.outboxFiles(), 2, "a snapshot that could not be removed is not forgotten")
		s.discardErr = nil
		s.sleep(2 * reportEvery)
		assert.Empty(t, s.snapshots)
		assert.Empty(t, s.outboxFiles())
	})
}

func TestFailuresAreReported(t *testing.T) {
	simulate(t, 1, func(t *testing.T, s *simulation, b *fakeSandbox) {
		b.diskEvery, b.fail = 0, func(bool) error { return status.Error(codes.FailedPrecondition, "cannot be saved") }
		s.sleep(fullEvery + 2*time.Second)
		require.NotEmpty(t, s.batches)
		tick := s.batches[0].GetSandboxes()[0].GetTicks()[0]
		assert.Equal(t, "cannot be saved", tick.GetFailure())
		assert.True(t, tick.GetFull())
		assert.Nil(t, tick.GetInfo())
		assert.Empty(t, s.outboxFiles())
	})
}

func TestUnreadableSnapshotIsReportedAsAFailure(t *testing.T) {
	simulate(t, 1, func(t *testing.T, s *simulation, b *fakeSandbox) {
		s.leaveUnreported(b)
		s.infoErr = errors.New("input/output error")
		assert.Contains(t, s.unreported(b)[0].GetFailure(), "input/output error")
	})
}

func TestUnreportedBeforeOmitsLaterTicks(t *testing.T) {
	simulate(t, 1, func(t *testing.T, s *simulation, b *fakeSandbox) {
		s.leaveUnreported(b)
		all, between := s.unreported(b), b.all[0].Add(time.Second)
		require.Len(t, all, 2)
		s.unlocked(func() {
			assert.Equal(t, all[:1], s.service.UnreportedBefore(b.ref, between))
			assert.Empty(t, s.service.UnreportedBefore(&nodev1.SandboxRef{Organisation: "acme", SessionId: "0", Generation: 4}, time.Now()))
		})
	})
}

// An operation can take its snapshot between the end of a tick's capture and its return.
func TestUnreportedIncludesATickAsSoonAsItsSnapshotExists(t *testing.T) {
	simulate(t, 1, func(t *testing.T, s *simulation, b *fakeSandbox) {
		b.takes = time.Hour
		s.sleep(time.Minute)
		assert.Empty(t, s.unreported(b))
		s.snapshots[s.service.outbox.of(keyOf(b.ref))[0].snapshotID()] = &nodev1.SnapshotInfo{}
		assert.Len(t, s.unreported(b), 1)
		s.sleep(time.Minute)
		assert.Empty(t, s.batches, "only finished ticks go in a batch")
	})
}
