package tick_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/tick"
)

const (
	diskEvery, fullEvery = 10 * time.Second, time.Minute
	budget               = 0.02
)

// box is a sandbox, and the snapshots that it got.
type box struct {
	paused, diskStill, memoryStill bool
	diskEvery, fullEvery           time.Duration
	// takes is how long a snapshot takes, all of it a pause if it is full.
	takes time.Duration
	// answer, if set, stands for a snapshot.
	answer func(full bool) (*nodev1.TickResponse, error)

	lastPause  time.Duration
	all, fulls []time.Time
}

// world is a node and a scheduler, on a simulated clock.
type world struct {
	nodev1.SandboxServiceClient
	nodev1.FleetServiceClient

	sync.Mutex
	boxes            map[string]*box
	starting         uint32
	underWay, atOnce int
}

func simulate(t *testing.T, count int, test func(*testing.T, *world, *box)) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{boxes: map[string]*box{}}
		for i := range count {
			w.boxes[fmt.Sprint(i)] = &box{diskEvery: diskEvery, fullEvery: fullEvery, takes: 20 * time.Millisecond}
		}
		w.Lock()
		defer w.Unlock()
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		go tick.Run(ctx, w, w)
		test(t, w, w.boxes["0"])
	})
}

// pass lets time pass. Otherwise the test has the world to itself.
func (w *world) pass(span time.Duration) {
	w.Unlock()
	defer w.Lock()
	time.Sleep(span)
}

func (w *world) ListSandboxes(context.Context, *nodev1.ListSandboxesRequest, ...grpc.CallOption) (*nodev1.ListSandboxesResponse, error) {
	w.Lock()
	defer w.Unlock()
	list := &nodev1.ListSandboxesResponse{Starting: w.starting}
	for id, b := range w.boxes {
		sandbox := &nodev1.Sandbox{
			Ref:      &nodev1.SandboxRef{SessionId: id},
			State:    nodev1.SandboxState_SANDBOX_STATE_RUNNING,
			Schedule: &coppicev1.SnapshotSchedule{DiskInterval: durationpb.New(b.diskEvery), FullInterval: durationpb.New(b.fullEvery)},
			Activity: &coppicev1.Activity{FullInterval: durationpb.New(b.fullInterval())},
		}
		if b.paused {
			sandbox.State = nodev1.SandboxState_SANDBOX_STATE_PAUSED
		}
		list.Sandboxes = append(list.Sandboxes, sandbox)
	}
	return list, nil
}

func (w *world) GetChanges(_ context.Context, req *nodev1.GetChangesRequest, _ ...grpc.CallOption) (*nodev1.GetChangesResponse, error) {
	w.Lock()
	defer w.Unlock()
	b := w.boxes[req.GetRef().GetSessionId()]
	return &nodev1.GetChangesResponse{DiskChanged: !b.diskStill, StateChanged: !b.diskStill || !b.memoryStill}, nil
}

func (w *world) Tick(ctx context.Context, req *nodev1.TickRequest, _ ...grpc.CallOption) (*nodev1.TickResponse, error) {
	w.Lock()
	defer w.Unlock()
	b := w.boxes[req.GetRef().GetSessionId()]
	if b.answer != nil {
		if response, err := b.answer(req.GetFull()); !response.GetTaken() {
			return response, err
		}
	}
	if b.all = append(b.all, time.Now()); req.GetFull() {
		b.fulls = append(b.fulls, time.Now())
	}
	w.underWay++
	w.atOnce = max(w.atOnce, w.underWay)
	done := time.After(b.takes)
	w.Unlock()
	select {
	case <-done:
	case <-ctx.Done():
	}
	w.Lock()
	if w.underWay--; req.GetFull() {
		b.lastPause = b.takes
	}
	return &nodev1.TickResponse{Taken: true}, nil
}

func gaps(t *testing.T, times []time.Time) (shortest, longest time.Duration) {
	require.Greater(t, len(times), 2)
	var all []time.Duration
	for i := range times[1:] {
		all = append(all, times[i+1].Sub(times[i]))
	}
	return slices.Min(all), slices.Max(all)
}

func TestAFullTickStandsForADiskTick(t *testing.T) {
	simulate(t, 1, func(t *testing.T, w *world, b *box) {
		w.pass(10*time.Minute + time.Second)
		assert.InDelta(t, 60, len(b.all), 1)
		assert.Len(t, b.fulls, 10)
		shortest, longest := gaps(t, b.all)
		assert.Equal(t, []time.Duration{diskEvery, diskEvery}, []time.Duration{shortest, longest})
	})
}

func TestOnlyWhatHasChangedIsTaken(t *testing.T) {
	for name, c := range map[string]struct {
		change     func(*box)
		all, fulls int
	}{
		"nothing changed": {func(b *box) { b.diskStill, b.memoryStill = true, true }, 0, 0},
		"only memory":     {func(b *box) { b.diskStill = true }, 2, 2},
		"paused":          {func(b *box) { b.paused = true }, 12, 2},
		"no disk ticks":   {func(b *box) { b.diskEvery = 0 }, 2, 2},
		"no full ticks":   {func(b *box) { b.fullEvery = 0 }, 12, 0},
		"a new schedule":  {func(b *box) { b.diskEvery, b.fullEvery = time.Second, 0 }, 120, 0},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, 1, func(t *testing.T, w *world, b *box) {
				w.pass(time.Minute + time.Millisecond)
				c.change(b)
				w.pass(time.Second)
				b.all, b.fulls = nil, nil
				w.pass(2 * time.Minute)
				assert.Len(t, b.all, c.all)
				assert.Len(t, b.fulls, c.fulls)
			})
		})
	}
}

func TestTicksAreSpreadOutAndGoOneAtATime(t *testing.T) {
	simulate(t, 200, func(t *testing.T, w *world, _ *box) {
		w.pass(2 * time.Minute)
		perSecond := map[int64]int{}
		for _, b := range w.boxes {
			assert.InDelta(t, 12, len(b.all), 1)
			for _, at := range b.all {
				perSecond[at.Unix()]++
			}
		}
		for _, count := range perSecond {
			assert.Less(t, count, 35, "the mean is 20")
		}
		assert.Equal(t, 1, w.atOnce)
	})
}

func TestTicksGiveWayToStartsForHalfAnInterval(t *testing.T) {
	simulate(t, 1, func(t *testing.T, w *world, b *box) {
		w.pass(diskEvery + time.Second)
		b.all, w.starting = b.all[:1], 1
		w.pass(3 * diskEvery)
		assert.Equal(t, diskEvery*3/2, b.all[1].Sub(b.all[0]))
		assert.Equal(t, diskEvery, b.all[2].Sub(b.all[1]), "lateness does not add up")
	})
}

func TestNoTickIsAnIntervalLate(t *testing.T) {
	simulate(t, 50, func(t *testing.T, w *world, hung *box) {
		// One at a time, these would need five times the time that there is.
		for _, b := range w.boxes {
			b.takes = time.Second
		}
		hung.takes = time.Hour
		w.pass(5 * time.Minute)
		assert.Len(t, hung.all, 1)
		for _, b := range w.boxes {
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
		simulate(t, 1, func(t *testing.T, w *world, b *box) {
			b.fullEvery, b.takes = every, 3*time.Second
			w.pass(20 * time.Minute)
			shortest, longest := gaps(t, b.fulls)
			assert.GreaterOrEqual(t, shortest, 150*time.Second)
			assert.Less(t, longest, 154*time.Second)
			_, longest = gaps(t, b.all)
			assert.Less(t, longest, 2*diskEvery, "disk ticks go on")
		})
	}
}

func TestATickThatWasPutOffIsTriedAgainSoon(t *testing.T) {
	for _, err := range []error{nil, status.Error(codes.Unavailable, "no scheduler")} {
		simulate(t, 1, func(t *testing.T, w *world, b *box) {
			tries := 0
			b.answer = func(bool) (*nodev1.TickResponse, error) {
				tries++
				return nil, err
			}
			b.fullEvery = 0
			w.pass(time.Minute)
			assert.LessOrEqual(t, tries, 60)
			b.answer = nil
			w.pass(1500 * time.Millisecond)
			assert.NotEmpty(t, b.all)
		})
	}
}

func TestDiskTicksGoOnWhileFullOnesFail(t *testing.T) {
	simulate(t, 1, func(t *testing.T, w *world, b *box) {
		failures := 0
		b.answer = func(full bool) (*nodev1.TickResponse, error) {
			if full {
				failures++
				return nil, status.Error(codes.FailedPrecondition, "cannot be saved")
			}
			return &nodev1.TickResponse{Taken: true}, nil
		}
		w.pass(3*time.Minute + time.Second)
		assert.Equal(t, 3, failures)
		assert.InDelta(t, 18, len(b.all), 1)
	})
}

func (b *box) fullInterval() time.Duration {
	if b.fullEvery == 0 {
		return 0
	}
	return max(b.fullEvery, time.Duration(float64(b.lastPause)/budget))
}
