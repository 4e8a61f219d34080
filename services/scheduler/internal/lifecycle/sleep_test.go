package lifecycle

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

func TestASessionThatGotBusyAfterItsReportIsLeftRunning(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	for _, reported := range []time.Duration{10 * time.Minute, 2 * time.Hour} {
		before := r.read(id)
		r.doze(r.read(id), reported)
		r.awaitSession(id, func(s *store.Session) bool { return s.Record.GetStep() > before.Record.GetStep() })
		r.requireSettled(id, running, 0)
	}
	assert.Equal(t, []coppicev1.EventType{coppicev1.EventType_EVENT_TYPE_CREATED}, r.events(id))
}

func TestIdleTimeBeforeAPauseCountsTowardsTheSuspend(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	r.node.alter(func() { r.node.idleFor = 5 * time.Minute })
	r.doze(r.read(id), 5*time.Minute)
	session := r.awaitSession(id, func(s *store.Session) bool { return s.GetState() == paused })
	assert.WithinDuration(t, time.Now().Add(55*time.Minute), session.SuspendDue(), time.Minute)

	session, err := r.Awake(t.Context(), org, id, false)
	require.NoError(t, err)
	assert.Equal(t, store.Never, session.SuspendDue())
}
