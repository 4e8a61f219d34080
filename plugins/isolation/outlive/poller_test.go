package outlive

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestAPollerServesEachWaiterUntilItIsDoneOrLeaves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		poller := Poller{Every: time.Second}
		// The second round finds the poller asleep.
		for range 2 {
			var met, abandoned int
			var waiters sync.WaitGroup
			waiters.Go(func() { assert.NoError(t, poller.Until(t.Context(), func() bool { met++; return met == 5 })) })
			ctx, cancel := context.WithTimeout(t.Context(), 2500*time.Millisecond)
			assert.ErrorIs(t, poller.Until(ctx, func() bool { abandoned++; return false }), context.DeadlineExceeded)
			cancel()
			waiters.Wait()
			time.Sleep(time.Minute)
			assert.Equal(t, []int{5, 2}, []int{met, abandoned})
		}
	})
}
