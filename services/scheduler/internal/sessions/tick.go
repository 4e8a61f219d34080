package sessions

import (
	"context"
	"errors"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/state"
)

var errNotNow = errors.New("the session is not ready for a tick")

// Tick takes a scheduled snapshot as an operation, and reports whether it did. Only nodes of
// release 64ae76a ask for this, during a rolling upgrade: later ones take their own ticks. It does
// not wait for a running operation, which may leave nothing to take.
func (m *Manager) Tick(ctx context.Context, req *nodev1.TickRequest) (bool, error) {
	ref := req.GetRef()
	_, err := m.Runner.Perform(ctx, idempotency.NoKey(ref.GetOrganisation()), func(p *lifecycle.Plan) error {
		session, err := m.Store.Session(ctx, ref.GetOrganisation(), ref.GetSessionId())
		if err != nil {
			return err
		}
		if !session.Idle() || !state.HasSandbox(session.GetState()) || session.GetGeneration() != ref.GetGeneration() || m.CheckKeyRevoked(ref.GetOrganisation()) != nil {
			return errNotNow
		}
		return p.Snapshot(session, lifecycle.Take{Full: req.GetFull(), Cause: coppicev1.SnapshotCause_SNAPSHOT_CAUSE_SCHEDULE})
	})
	if errors.Is(err, errNotNow) {
		return false, nil
	}
	return err == nil, err
}
