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

// Tick takes a scheduled snapshot, and reports whether it did. It does not wait its
// turn: the step before it may well leave nothing to take.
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
