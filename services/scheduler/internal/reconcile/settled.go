package reconcile

import (
	"sync"
	"time"

	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// settledTTL frees the records of a node that is gone, or reports to another scheduler.
const settledTTL = time.Minute

// sessionsByOrg holds sessions by organisation and id.
type sessionsByOrg map[string]map[string]*store.Session

// settledSessions keeps, for each node, the records that its last report called for no work on.
// The next report then only has to check their revisions.
type settledSessions struct{ byNode sync.Map }

type settledEntry struct {
	sessions sessionsByOrg
	expiry   *time.Timer
}

// take removes a node's records, so that the caller alone has them and may modify them.
func (s *settledSessions) take(node string) sessionsByOrg {
	found, ok := s.byNode.LoadAndDelete(node)
	if !ok {
		return nil
	}
	entry := found.(*settledEntry)
	entry.expiry.Stop()
	return entry.sessions
}

func (s *settledSessions) put(node string, sessions sessionsByOrg) {
	entry := &settledEntry{sessions: sessions}
	entry.expiry = time.AfterFunc(settledTTL, func() { s.byNode.CompareAndDelete(node, entry) })
	s.byNode.Store(node, entry)
}
