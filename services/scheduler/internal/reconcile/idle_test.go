package reconcile

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"google.golang.org/protobuf/types/known/durationpb"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/state"
)

func idleSandbox(idleFor, withoutWorkFor time.Duration) *nodev1.Sandbox {
	return &nodev1.Sandbox{
		Activity:    &coppicev1.Activity{IdleFor: durationpb.New(idleFor)},
		PendingWork: &nodev1.PendingWork{IdleFor: durationpb.New(withoutWorkFor)},
	}
}

func TestOnlyAChosenIdleTimeFreezesPendingWork(t *testing.T) {
	minute, hour, never := durationpb.New(time.Minute), durationpb.New(time.Hour), durationpb.New(0)
	for _, c := range []struct {
		policy                *coppicev1.IdlePolicy
		withWork, withoutWork state.State
	}{
		// A record from before times were marked as chosen looks like the first.
		{&coppicev1.IdlePolicy{PauseAfter: minute, SuspendAfter: hour}, state.Running, state.Suspended},
		{&coppicev1.IdlePolicy{PauseAfter: never, PauseChosen: true, SuspendAfter: hour}, state.Running, state.Suspended},
		{&coppicev1.IdlePolicy{PauseAfter: minute, PauseChosen: true, SuspendAfter: hour}, state.Paused, state.Suspended},
		{&coppicev1.IdlePolicy{PauseAfter: minute, SuspendAfter: hour, SuspendChosen: true}, state.Suspended, state.Suspended},
		{&coppicev1.IdlePolicy{PauseAfter: minute, SuspendAfter: never, SuspendChosen: true}, state.Running, state.Paused},
	} {
		assert.Equal(t, c.withWork, dueSleep(c.policy, idleSandbox(2*time.Hour, 0)), "%v", c.policy)
		assert.Equal(t, c.withoutWork, dueSleep(c.policy, idleSandbox(2*time.Hour, 2*time.Hour)), "%v", c.policy)
	}
}
