package lifecycle

import (
	"context"
	"errors"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

var errNotNow = errors.New("the session is not ready for a tick")

// Tick takes a scheduled snapshot, and reports whether it did. It does not wait its
// turn: the step before it may well leave nothing to take.
func (m *Manager) Tick(ctx context.Context, req *nodev1.TickRequest) (bool, error) {
	ref := req.GetRef()
	_, err := m.perform(ctx, request{org: ref.GetOrganisation()}, func(p *plan) error {
		session, err := m.store.Session(ctx, ref.GetOrganisation(), ref.GetSessionId())
		if err != nil {
			return err
		}
		if !idle(session) || !hasSandbox(session.GetState()) || session.GetGeneration() != ref.GetGeneration() || m.barred(ref.GetOrganisation()) != nil {
			return errNotNow
		}
		p.begin(session, &recordv1.Operation{Kind: opSnapshot, Take: p.planTake(session, req.GetFull(), coppicev1.SnapshotCause_SNAPSHOT_CAUSE_SCHEDULE)})
		return nil
	})
	if errors.Is(err, errNotNow) {
		return false, nil
	}
	return err == nil, err
}
