package autosnapshot

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/sandbox"
)

func gaps(t *testing.T, times []time.Time) (shortest, longest time.Duration) {
	require.Greater(t, len(times), 2)
	var all []time.Duration
	for i := range times[1:] {
		all = append(all, times[i+1].Sub(times[i]))
	}
	return slices.Min(all), slices.Max(all)
}

func TestFullTickReplacesADiskTick(t *testing.T) {
	simulate(t, 1, func(t *testing.T, s *simulation, b *fakeSandbox) {
		s.sleep(10*time.Minute + time.Second)
		assert.InDelta(t, 60, len(b.all), 1)
		assert.Len(t, b.fulls, 10)
		shortest, longest := gaps(t, b.all)
		assert.Equal(t, []time.Duration{diskEvery, diskEvery}, []time.Duration{shortest, longest})
	})
}

func TestOnlyWhatHasChangedIsTaken(t *testing.T) {
	for name, c := range map[string]struct {
		change     func(*fakeSandbox)
		all, fulls int
	}{
		"nothing changed": {func(b *fakeSandbox) { b.diskUnchanged, b.memoryUnchanged = true, true }, 0, 0},
		"only memory":     {func(b *fakeSandbox) { b.diskUnchanged = true }, 2, 2},
		"paused":          {func(b *fakeSandbox) { b.state = nodev1.SandboxState_SANDBOX_STATE_PAUSED }, 12, 2},
		"ended":           {func(b *fakeSandbox) { b.state = nodev1.SandboxState_SANDBOX_STATE_ENDED }, 0, 0},
		"no disk ticks":   {func(b *fakeSandbox) { b.diskEvery = 0 }, 2, 2},
		"no full ticks":   {func(b *fakeSandbox) { b.fullEvery = 0 }, 12, 0},
		"a new schedule":  {func(b *fakeSandbox) { b.diskEvery, b.fullEvery = time.Second, 0 }, 120, 0},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, 1, func(t *testing.T, s *simulation, b *fakeSandbox) {
				s.sleep(time.Minute + time.Millisecond)
				c.change(b)
				s.sleep(time.Second)
				b.all, b.fulls = nil, nil
				s.sleep(2 * time.Minute)
				assert.Len(t, b.all, c.all)
				assert.Len(t, b.fulls, c.fulls)
			})
		})
	}
}

func TestTicksAreSpreadOutAndGoOneAtATime(t *testing.T) {
	simulate(t, 200, func(t *testing.T, s *simulation, _ *fakeSandbox) {
		s.sleep(2 * time.Minute)
		perSecond := map[int64]int{}
		for _, b := range s.sandboxes {
			assert.InDelta(t, 12, len(b.all), 1)
			for _, at := range b.all {
				perSecond[at.Unix()]++
			}
		}
		for _, count := range perSecond {
			assert.Less(t, count, 35, "the mean is 20")
		}
		assert.Equal(t, 1, s.mostRunning)
	})
}

func TestTicksWaitForStartsForHalfAnInterval(t *testing.T) {
	simulate(t, 1, func(t *testing.T, s *simulation, b *fakeSandbox) {
		s.sleep(diskEvery + time.Second)
		b.all, s.starting = b.all[:1], 1
		s.sleep(3 * diskEvery)
		assert.Equal(t, diskEvery*3/2, b.all[1].Sub(b.all[0]))
		assert.Equal(t, diskEvery, b.all[2].Sub(b.all[1]), "lateness does not add up")
	})
}

func TestNoTickIsAnIntervalLate(t *testing.T) {
	simulate(t, 50, func(t *testing.T, s *simulation, hung *fakeSandbox) {
		// One at a time, these would need five times the time that there is.
		for _, b := range s.sandboxes {
			b.takes = time.Second
		}
		hung.takes = time.Hour
		s.sleep(5 * time.Minute)
		assert.Len(t, hung.all, 1)
		for _, b := range s.sandboxes {
			if b != hung {
				_, longest := gaps(t, append(b.all, time.Now()))
				assert.Less(t, longest+b.takes, 2*diskEvery)
				assert.InDelta(t, 5, len(b.fulls), 1)
			}
		}
	})
}

func TestFullTicksKeepToThePauseBudget(t *testing.T) {
	for _, every := range []time.Duration{time.Second, time.Minute} {
		simulate(t, 1, func(t *testing.T, s *simulation, b *fakeSandbox) {
			b.fullEvery, b.takes = every, 3*time.Second
			s.sleep(20 * time.Minute)
			shortest, longest := gaps(t, b.fulls)
			assert.GreaterOrEqual(t, shortest, 150*time.Second)
			assert.Less(t, longest, 154*time.Second)
			_, longest = gaps(t, b.all)
			assert.Less(t, longest, 2*diskEvery, "disk ticks go on")
		})
	}
}

func TestPostponedTickIsRetriedSoonAndNotReported(t *testing.T) {
	simulate(t, 1, func(t *testing.T, s *simulation, b *fakeSandbox) {
		tries := 0
		b.fullEvery, b.fail = 0, func(bool) error {
			tries++
			return sandbox.ErrTickPostponed
		}
		s.sleep(time.Minute)
		assert.LessOrEqual(t, tries, 60)
		assert.Empty(t, s.batches)
		b.fail = nil
		s.sleep(1500 * time.Millisecond)
		assert.NotEmpty(t, b.all)
	})
}

func TestDiskTicksContinueWhileFullOnesFail(t *testing.T) {
	simulate(t, 1, func(t *testing.T, s *simulation, b *fakeSandbox) {
		failures := 0
		b.fail = func(full bool) error {
			if !full {
				return nil
			}
			failures++
			return errors.New("cannot be saved")
		}
		s.sleep(3*time.Minute + time.Second)
		assert.Equal(t, 3, failures)
		assert.InDelta(t, 18, len(b.all), 1)
	})
}
