package core

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

func TestASessionThatGotBusyAfterItsReportIsLeftRunning(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	for _, reported := range []time.Duration{10 * time.Minute, 2 * time.Hour} {
		before := r.read(id)
		r.node.with(func() { r.node.reportedIdleFor = reported })
		require.Eventually(t, func() bool {
			r.report()
			return r.read(id).Record.GetStep() > before.Record.GetStep()
		}, time.Minute, 20*time.Millisecond)
		r.node.with(func() { r.node.reportedIdleFor = 0 })
		r.awaitSession(id, func(*store.Session) bool { return true })
	}
	r.awaitSession(id, func(*store.Session) bool { return true })
	r.requireSettled(id, state.Running, 0)
	assert.Equal(t, []coppicev1.EventType{coppicev1.EventType_EVENT_TYPE_CREATED}, r.events(id))
}

func TestIdleTimeBeforeAPauseCountsTowardsTheSuspend(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	r.node.with(func() { r.node.idleFor, r.node.reportedIdleFor = 5*time.Minute, 5*time.Minute })
	r.report()
	session := r.awaitSession(id, func(s *store.Session) bool { return s.GetState() == state.Paused })
	assert.WithinDuration(t, time.Now().Add(55*time.Minute), session.SuspendDue(), time.Minute)

	session, err := r.Sessions.Wake(t.Context(), org, id, false)
	require.NoError(t, err)
	assert.Equal(t, store.Never, session.SuspendDue())
}
