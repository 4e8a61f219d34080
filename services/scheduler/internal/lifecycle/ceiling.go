package lifecycle

import (
	"context"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/policy"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// SetCeiling keeps the organisation's own policy, and returns once all its sandboxes follow it.
func (m *Manager) SetCeiling(ctx context.Context, org string, req *coppicev1.SetCeilingRequest) (*coppicev1.Policy, error) {
	ceiling := &coppicev1.Policy{Name: req.GetName(), Source: req.GetSource(), UpdateTime: timestamppb.Now()}
	if req.GetName() != "" {
		named, err := m.store.Policy(ctx, org, req.GetName())
		if err != nil {
			return nil, err
		}
		ceiling.Source = named.GetSource()
	}
	if _, err := policy.Compile(ctx, ceiling.GetSource()); err != nil {
		return nil, err
	}
	return ceiling, m.changeCeiling(ctx, newRequest(org, req), ceiling)
}

// DeleteCeiling leaves each session to its own policy.
func (m *Manager) DeleteCeiling(ctx context.Context, org string, req *coppicev1.DeleteCeilingRequest) error {
	return m.changeCeiling(ctx, newRequest(org, req), nil)
}

func (m *Manager) changeCeiling(ctx context.Context, req request, ceiling *coppicev1.Policy) error {
	_, err := m.perform(ctx, req, func(p *plan) error {
		p.txn.PutCeiling(ceiling)
		return nil
	})
	if err != nil {
		return err
	}
	return m.pushTo(ctx, req.org, func(*store.Session) bool { return true })
}
