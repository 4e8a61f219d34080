package lifecycle

import (
	"context"
	"slices"
	"sync"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// The sessions that `coppice down` suspends are woken by the streams that wait for them, as
// idle ones are, but only after the restart. So a scheduler remembers, in memory alone, that
// it is about to be stopped.

// shutdownGrace is how long after its last suspend a shutdown is taken to have failed.
const shutdownGrace = 15 * time.Second

// shutdowns counts, by organisation, the suspends for a shutdown that are under way or recent.
type shutdowns struct {
	mu       sync.Mutex
	suspends map[string]int
}

// begin counts a suspend, until shutdownGrace after end is called.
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

// checkWake refuses to wake a session that was suspended for a shutdown that is still under way.
func (s *shutdowns) checkWake(session *store.Session) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !session.GetSuspendedForShutdown() || s.suspends[session.GetOrganisation()] == 0 {
		return nil
	}
	refusal, _ := status.Newf(codes.Unavailable, "Coppice is being taken down, and has suspended session %s: repeat the call once it is up", session.GetId()).
		WithDetails(&errdetails.ErrorInfo{Reason: "SHUTTING_DOWN", Domain: "coppice"}) // It is no success, and encodes.
	return refusal.Err()
}

// hasPendingWork reports whether one of a running session's processes would go on by itself.
func (m *Manager) hasPendingWork(ctx context.Context, session *store.Session) (pending bool) {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	request := &nodev1.CheckActivityRequest{Ref: session.Sandbox(), PendingWork: true, BeforeSleep: true, EvenIfBusy: true}
	err := m.fleet.CallOnce(session.GetNode(), func(conn *grpc.ClientConn) error {
		reply, err := nodev1.NewSandboxServiceClient(conn).CheckActivity(ctx, request)
		pending = reply.GetSandbox().GetPendingWork().GetProcess() != "" ||
			slices.Contains(reply.GetSandbox().GetPendingWork().GetReasons(), coppicev1.AwakeReason_AWAKE_REASON_PROCESS)
		return err
	})
	return pending || err != nil
}

// wakeAfterRestart restores a session that was at work when Coppice was taken down. It waits
// for a node with room, and then tries once: after a failure the session wakes when it is used.
func (m *Manager) wakeAfterRestart(ctx context.Context, session *store.Session) {
	p := m.newPlan(session.GetOrganisation())
	if m.shutdowns.checkWake(session) == nil && m.planMove(ctx, p, session, opRestore, false) == nil {
		session.Record.WakeTime = nil
		m.inBackground(p)
	}
}
