package sessions

import (
	"context"
	"slices"

	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// maxActors is how many keys a session remembers: the first, and the most recent ones.
const maxActors = 256

// RecordActor records that a key has worked in a session, and so may not approve that session's requests.
func (m *Manager) RecordActor(ctx context.Context, session *store.Session, keyID string) error {
	if keyID == "" || slices.Contains(session.Record.GetActors(), keyID) {
		return nil
	}
	_, err := m.Store.UpdateSession(ctx, session.GetOrganisation(), session.GetId(), func(_ *store.Txn, session *store.Session) error {
		session.Record.Actors = withActor(session.Record.GetActors(), keyID)
		return nil
	})
	return err
}

func withActor(actors []string, keyID string) []string {
	if keyID == "" || slices.Contains(actors, keyID) {
		return actors
	}
	if actors = append(slices.Clone(actors), keyID); len(actors) > maxActors {
		return slices.Delete(actors, 1, 2)
	}
	return actors
}
