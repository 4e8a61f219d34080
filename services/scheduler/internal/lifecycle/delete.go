package lifecycle

import (
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Delete plans the removal of a session's records, and then of its sandboxes. It is a single write
// and not an operation, so it works in every state. An operation under way fails at its next write.
func (p *Plan) Delete(session *store.Session, event *coppicev1.Event) {
	event.SessionId = session.GetId()
	p.Txn.AddEvent(session, event)
	p.Txn.DeleteSession(session)
	snapshots.RemoveAll(p.Txn, session)
	if session.Record.GetOperation().GetStart() != nil {
		p.deleted = append(p.deleted, newSandbox(session))
	}
	if state.Of(session).NeedsNode() {
		p.deleted = append(p.deleted, currentSandbox(session))
	}
}
