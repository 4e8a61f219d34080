package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"slices"

	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// newKills returns a sandbox's out-of-memory kills that have no event yet.
func newKills(session *store.Session, sandbox *nodev1.Sandbox) []*guestv1.OutOfMemoryKill {
	r, generation := session.Record, sandbox.GetRef().GetGeneration()
	return slices.DeleteFunc(slices.Clone(sandbox.GetOutOfMemoryKills()), func(kill *guestv1.OutOfMemoryKill) bool {
		return generation == r.GetOutOfMemoryGeneration() && kill.GetNumber() <= r.GetOutOfMemoryNumber()
	})
}

// recordKills gives each new kill an event. If no caller was waiting for the command,
// the next one is told too.
func (m *Manager) recordKills(ctx context.Context, session *store.Session, sandbox *nodev1.Sandbox) error {
	txn := m.store.Begin(session.GetOrganisation())
	for _, kill := range newKills(session, sandbox) {
		message := fmt.Sprintf("the session ran out of memory, so the processes of command %q (%q) were killed", kill.GetProcessId(), kill.GetCommandLine())
		addEvent(txn, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_OUT_OF_MEMORY, Message: message})
		if kill.GetBackground() {
			addLoss(session, &coppicev1.Loss{Message: message})
		}
		session.Record.OutOfMemoryGeneration, session.Record.OutOfMemoryNumber = sandbox.GetRef().GetGeneration(), kill.GetNumber()
	}
	txn.PutSession(session)
	// After a conflict, the next report brings the kills again.
	if err := txn.Commit(ctx); !errors.Is(err, store.ErrConflict) {
		return err
	}
	return nil
}
