package state

import (
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Owns reports whether a node may run a session, whatever the generation.
func Owns(node string, session *store.Session) bool {
	return OwnsGeneration(node, session, session.GetGeneration()) || OwnsGeneration(node, session, session.Record.GetOperation().GetStart().GetGeneration())
}

// OwnsGeneration reports whether a node may run that generation of a session's sandbox.
func OwnsGeneration(node string, session *store.Session, generation uint64) bool {
	op := session.Record.GetOperation()
	if start := op.GetStart(); start.GetNode() == node && start.GetGeneration() == generation {
		return op.GetFailure() == ""
	}
	return session.GetNode() == node && session.GetGeneration() == generation && HasSandbox(Of(session).State)
}
