package sandbox_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/services/node/internal/fake"
)

func TestPauseAndResumeCanBeRepeated(t *testing.T) {
	f := newFixture(t)
	for range 2 {
		require.NoError(t, f.pause(1))
		assert.Equal(t, paused, f.sb.State())
		assert.True(t, f.guest.Frozen())
		assert.True(t, rpc.IsNotDelivered(f.write("refused")))
	}
	for range 2 {
		require.NoError(t, f.resume(2))
		assert.Equal(t, running, f.sb.State())
		assert.NoError(t, f.write("accepted"))
	}
}

func TestStaleStepsAreRefused(t *testing.T) {
	f := newFixture(t)
	require.NoError(t, f.pause(5))
	requireCode(t, codes.Aborted, f.resume(4))
	assert.True(t, f.guest.Frozen())

	require.NoError(t, f.resume(6))
	requireCode(t, codes.Aborted, f.pause(5))
	assert.True(t, f.guest.Running())
}

func TestHighestOfConcurrentStepsWins(t *testing.T) {
	f := newFixture(t)
	var calls sync.WaitGroup
	// Odd steps pause, and the highest step is odd.
	for step := range uint64(22) {
		calls.Go(func() {
			call := f.resume
			if step%2 == 1 {
				call = f.pause
			}
			assert.Contains(t, []codes.Code{codes.OK, codes.Aborted}, status.Code(call(step)))
		})
	}
	calls.Wait()
	assert.Equal(t, paused, f.sb.State())
	assert.True(t, f.guest.Frozen())
}

func TestPauseInterruptsCallsInFlight(t *testing.T) {
	f := newFixture(t)
	work := f.Block(fake.GuestWork)
	call := fake.Go(func() error { return f.write("slow") })
	work.Wait()
	require.NoError(t, f.pause(1))
	err := call()
	requireCode(t, codes.Unavailable, err)
	assert.False(t, rpc.IsNotDelivered(err), "the guest has received the call")
}

func TestIdlePauseSparesAnActiveSandbox(t *testing.T) {
	f := newFixture(t)
	work := f.Block(fake.GuestWork)
	call := fake.Go(func() error { return f.write("slow") })
	work.Wait()
	requireCode(t, codes.Canceled, f.sb.Pause(t.Context(), 1, time.Nanosecond))
	work.Release()
	require.NoError(t, call())
	assert.True(t, f.guest.Running())

	fake.Eventually(t, "the sandbox is idle", func() bool { return f.sb.Status().GetActivity().GetIdleFor().AsDuration() > 0 })
	require.NoError(t, f.sb.Pause(t.Context(), 1, time.Nanosecond))
	assert.True(t, f.guest.Frozen())
}

func TestPauseFinishesAfterItsCallerLeaves(t *testing.T) {
	f := newFixture(t)
	ctx, cancel := context.WithCancel(t.Context())
	freeze := f.Block(fake.Pause)
	pause := fake.Go(func() error { return f.sb.Pause(ctx, 1, 0) })
	freeze.Wait()
	cancel()
	freeze.Release()
	require.NoError(t, pause())
	assert.True(t, f.guest.Frozen())
}

func TestFailedPauseAndResumeCanBeRetried(t *testing.T) {
	f := newFixture(t)
	f.Fail(fake.Pause, errInjected)
	require.ErrorIs(t, f.pause(1), errInjected)
	require.NoError(t, f.pause(1))
	assert.True(t, f.guest.Frozen())

	f.Fail(fake.Resume, errInjected)
	require.ErrorIs(t, f.resume(2), errInjected)
	assert.Equal(t, paused, f.sb.State())
	require.NoError(t, f.resume(2))
	assert.True(t, f.guest.Running())
}

func TestGuestCannotPreventItsPause(t *testing.T) {
	f := newFixture(t)
	f.Fail(fake.GuestFlush, errInjected)
	require.NoError(t, f.pause(1))
	assert.True(t, f.guest.Frozen())
}

func TestForcePauseInterruptsAFlushThatHangs(t *testing.T) {
	f := newFixture(t)
	flush := f.Block(fake.GuestFlush)
	capture := fake.Go(func() error { return f.capture("a", true) })
	flush.Wait()
	require.True(t, f.sb.ForcePause("the disk is full"))
	require.NoError(t, capture())
	assert.True(t, f.guest.Frozen(), "the snapshot must not thaw it")
	assert.Equal(t, "the disk is full", f.sb.Status().GetReason())
	assert.False(t, f.sb.ForcePause("again"))
}
