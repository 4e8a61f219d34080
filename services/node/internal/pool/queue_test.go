package pool

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/semaphore"
)

func TestALaunchWaitsForItsTurnButNotForOneThatHangs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		queue := launchQueue{semaphore.NewWeighted(1)}
		enter := func() (done func(), waited time.Duration) {
			began := time.Now()
			done, err := queue.enter(t.Context())
			require.NoError(t, err)
			return done, time.Since(began)
		}
		quick, waited := enter()
		assert.Zero(t, waited)
		time.AfterFunc(time.Millisecond, quick)
		hung, waited := enter()
		assert.Equal(t, time.Millisecond, waited)
		_, waited = enter()
		assert.Equal(t, maxTurn, waited)

		hung()
		impatient, cancel := context.WithTimeout(t.Context(), maxTurn/2)
		defer cancel()
		_, err := queue.enter(impatient)
		assert.ErrorIs(t, err, context.DeadlineExceeded, "a turn that had run out must not be given back again")
	})
}
