package lifecycle

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

func idleSandbox(idleFor, withoutWorkFor time.Duration) *nodev1.Sandbox {
	return &nodev1.Sandbox{
		Activity:    &coppicev1.Activity{IdleFor: durationpb.New(idleFor)},
		PendingWork: &nodev1.PendingWork{IdleFor: durationpb.New(withoutWorkFor)},
	}
}

func TestOnlyAChosenIdleTimeFreezesPendingWork(t *testing.T) {
	minute, hour, never := durationpb.New(time.Minute), durationpb.New(time.Hour), durationpb.New(0)
	var none recordv1.OperationKind
	for _, c := range []struct {
		policy                *coppicev1.IdlePolicy
		withWork, withoutWork recordv1.OperationKind
	}{
		// A record from before times were marked as chosen looks like the first.
		{&coppicev1.IdlePolicy{PauseAfter: minute, SuspendAfter: hour}, none, opSuspend},
		{&coppicev1.IdlePolicy{PauseAfter: never, PauseChosen: true, SuspendAfter: hour}, none, opSuspend},
		{&coppicev1.IdlePolicy{PauseAfter: minute, PauseChosen: true, SuspendAfter: hour}, opPause, opSuspend},
		{&coppicev1.IdlePolicy{PauseAfter: minute, SuspendAfter: hour, SuspendChosen: true}, opSuspend, opSuspend},
		{&coppicev1.IdlePolicy{PauseAfter: minute, SuspendAfter: never, SuspendChosen: true}, none, opPause},
	} {
		assert.Equal(t, c.withWork, dueSleep(c.policy, idleSandbox(2*time.Hour, 0)).GetKind(), "%v", c.policy)
		assert.Equal(t, c.withoutWork, dueSleep(c.policy, idleSandbox(2*time.Hour, 2*time.Hour)).GetKind(), "%v", c.policy)
	}
}

func TestASessionThatGotBusyAfterItsReportIsLeftRunning(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	for _, reported := range []time.Duration{10 * time.Minute, 2 * time.Hour} {
		before := r.read(id)
		r.node.alter(func() { r.node.checkedIdleFor = reported })
		r.doze(r.read(id), idleSandbox(reported, reported))
		r.awaitSession(id, func(s *store.Session) bool { return s.Record.GetStep() > before.Record.GetStep() })
		r.requireSettled(id, running, 0)
	}
	assert.Equal(t, []coppicev1.EventType{coppicev1.EventType_EVENT_TYPE_CREATED}, r.events(id))
}

func TestIdleTimeBeforeAPauseCountsTowardsTheSuspend(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	r.node.alter(func() { r.node.idleFor, r.node.checkedIdleFor = 5*time.Minute, 5*time.Minute })
	r.doze(r.read(id), idleSandbox(5*time.Minute, 5*time.Minute))
	session := r.awaitSession(id, func(s *store.Session) bool { return s.GetState() == paused })
	assert.WithinDuration(t, time.Now().Add(55*time.Minute), session.SuspendDue(), time.Minute)

	session, err := r.Awake(t.Context(), org, id, false)
	require.NoError(t, err)
	assert.Equal(t, store.Never, session.SuspendDue())
}
