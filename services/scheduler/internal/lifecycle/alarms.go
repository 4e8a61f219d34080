package lifecycle

import (
	"context"
	"errors"
	"time"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// ringAlarms begins the deletes, recoveries, wakes and suspends whose time has come.
func (m *Manager) ringAlarms(ctx context.Context, org string) error {
	sessions, err := m.due(ctx, org, time.Now())
	for _, session := range sessions {
		err = errors.Join(err, m.ring(ctx, session))
	}
	return err
}

func (m *Manager) due(ctx context.Context, org string, before time.Time) (map[string]*store.Session, error) {
	due, err := m.store.DueSessionIDs(ctx, org, before)
	if err != nil {
		return nil, err
	}
	return m.store.Sessions(ctx, org, due)
}

func (m *Manager) ring(ctx context.Context, session *store.Session) error {
	switch {
	case passed(session.GetDeleteTime()):
		p := m.newPlan(session.GetOrganisation())
		m.erase(p, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_DELETED, Message: "its deadline has come"})
		m.inBackground(p)
	case !idle(session):
	case passed(session.Record.GetRecovery().GetAttemptTime()) && m.barred(session.GetOrganisation()) == nil:
		return m.attemptRecovery(ctx, session)
	case store.TimeOrNever(session.Record.GetWakeTime()).Before(m.startTime):
		m.wakeAfterRestart(ctx, session)
	case session.SuspendDue().Before(time.Now()):
		m.suspendUnasked(session)
	}
	return nil
}
