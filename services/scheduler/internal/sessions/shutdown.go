package sessions

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/coppice/coppice/internal/reason"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// An open stream wakes a session that `coppice down` has suspended, but it must not do so before
// the restart. So a scheduler remembers, in memory only, that it is about to be stopped.

// shutdownGrace is how long after its last suspend a shutdown is assumed to have been abandoned.
const shutdownGrace = 15 * time.Second

// shutdowns counts, by organisation, the suspends for a shutdown that are under way or recent.
type shutdowns struct {
	mu       sync.Mutex
	suspends map[string]int
}

// begin counts a suspend until shutdownGrace after end is called.
func (s *shutdowns) begin(org string) (end func()) {
	s.add(org, 1)
	return func() { time.AfterFunc(shutdownGrace, func() { s.add(org, -1) }) }
}

func (s *shutdowns) add(org string, n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.suspends == nil {
		s.suspends = map[string]int{}
	}
	s.suspends[org] += n
}

// checkWake refuses to wake a session that was suspended for a shutdown which is still under way.
func (s *shutdowns) checkWake(session *store.Session) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if state.Of(session).Pause != state.ByShutdown || s.suspends[session.GetOrganisation()] == 0 {
		return nil
	}
	return reason.ShuttingDown.Errorf(codes.Unavailable, "Coppice is being taken down, and has suspended session %s: repeat the call once it is up", session.GetId())
}

// WakeAfterRestart restores a session that was working when Coppice was taken down. It waits for a
// node with room, and then makes one attempt. If that fails, the session wakes when it is next used.
func (m *Manager) WakeAfterRestart(ctx context.Context, session *store.Session) {
	p := m.Runner.NewPlan(session.GetOrganisation())
	if m.shutdowns.checkWake(session) == nil && p.Restore(ctx, session, lifecycle.RestoreOptions{}) == nil {
		session.Record.WakeTime = nil
		p.Start()
	}
}
