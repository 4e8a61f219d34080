package sessions

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/internal/config"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestTheLimitsOfIntervals(t *testing.T) {
	const day = 24 * time.Hour
	schedule, idle := &coppicev1.SnapshotSchedule{}, &coppicev1.IdlePolicy{}
	check := func() error {
		return ApplyDefaults(&coppicev1.Session{SnapshotSchedule: schedule, IdlePolicy: idle}, config.Default().Scheduler)
	}
	for field, most := range map[**durationpb.Duration]time.Duration{
		&schedule.DiskInterval: day, &schedule.FullInterval: day, &schedule.UploadInterval: day, &idle.PauseAfter: 365 * day, &idle.SuspendAfter: 365 * day,
	} {
		for _, period := range []time.Duration{time.Second - 1, most + 1} {
			*field = durationpb.New(period)
			assert.ErrorContains(t, check(), "from a second to")
		}
		for _, period := range []time.Duration{time.Second, most} {
			*field = durationpb.New(period)
			assert.NoError(t, check())
		}
	}
	for budget, fits := range map[float64]bool{0.00099: false, 0.001: true, 1: true, 1.001: false} {
		schedule.PauseBudget = &budget
		assert.Equal(t, fits, check() == nil, budget)
	}
}

func TestTheLimitOfActors(t *testing.T) {
	var keys, actors []string
	act := func() {
		keys = append(keys, fmt.Sprint(len(keys)))
		actors = withActor(actors, keys[len(keys)-1])
	}
	for range 256 {
		act()
	}
	assert.Equal(t, keys, actors)
	act()
	assert.Equal(t, slices.Concat(keys[:1], keys[2:]), actors)
}
