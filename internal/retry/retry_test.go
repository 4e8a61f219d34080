package retry

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

var errUnavailable = status.Error(codes.Unavailable, "down")

func TestDelaysGrowToMaxAndReset(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		var seconds []float64
		assert.NoError(t, Do(t.Context(), Backoff{First: time.Second, Max: 5 * time.Second, Multiplier: 2}, func(reset func()) bool {
			if seconds = append(seconds, time.Since(start).Seconds()); len(seconds) == 6 {
				reset()
			}
			return len(seconds) < 8
		}))
		assert.Equal(t, []float64{0, 1, 3, 7, 12, 17, 18, 20}, seconds)
	})
}

func TestWhileUnavailableCountsFromTheFirstFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		firstFailure := time.Now().Add(time.Hour)
		var millis []int64
		err := WhileUnavailable(t.Context(), 600*time.Millisecond, func() error {
			time.Sleep(time.Until(firstFailure))
			millis = append(millis, time.Since(firstFailure).Milliseconds())
			return errUnavailable
		})
		assert.Equal(t, errUnavailable, err)
		assert.Equal(t, []int64{0, 1, 3, 7, 15, 31, 63, 127, 255, 505, 755}, millis)
	})
}

func TestTransientGivesUpAtItsLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		assert.Equal(t, errUnavailable, Transient(t.Context(), func(context.Context) error { return errUnavailable }))
		assert.WithinRange(t, time.Now(), start.Add(18500*time.Millisecond), start.Add(20*time.Second))
	})
}

func TestRetriedCodes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for code := codes.Canceled; code <= codes.Unauthenticated; code++ {
			failOnce := func() func() error {
				next := status.Error(code, "failed")
				return func() (err error) {
					err, next = next, nil
					return err
				}
			}
			assert.Equal(t, code == codes.Unavailable, WhileUnavailable(t.Context(), time.Second, failOnce()) == nil, code)

			call := failOnce()
			transient := code == codes.Unavailable || code == codes.Canceled || code == codes.DeadlineExceeded
			assert.Equal(t, transient, Transient(t.Context(), func(context.Context) error { return call() }) == nil, code)
		}
	})
}

func TestEndedContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	assert.Equal(t, errUnavailable, WhileUnavailable(ctx, time.Hour, func() error { return errUnavailable }))
	assert.ErrorIs(t, Transient(ctx, func(context.Context) error { return errUnavailable }), context.Canceled)
}
