package lifecycle

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/policy"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// SetPolicy keeps a policy, and returns once the sandboxes that use it follow it.
func (m *Manager) SetPolicy(ctx context.Context, org string, req *coppicev1.SetPolicyRequest) (*coppicev1.Policy, error) {
	if _, err := policy.Compile(ctx, req.GetSource()); err != nil {
		return nil, status.Error(codes.InvalidArgument, status.Convert(err).Message())
	}
	_, err := m.perform(ctx, newRequest(org, req), func(p *plan) error {
		p.txn.PutPolicy(&coppicev1.Policy{Name: req.GetName(), Source: req.GetSource(), UpdateTime: timestamppb.Now()})
		return nil
	})
	if err != nil {
		return nil, err
	}
	if err := m.pushPolicy(ctx, org, req.GetName()); err != nil {
		return nil, err
	}
	return m.store.Policy(ctx, org, req.GetName())
}

// DeletePolicy removes a policy. The sessions that use it are denied all egress.
func (m *Manager) DeletePolicy(ctx context.Context, org string, req *coppicev1.DeletePolicyRequest) error {
	if policy.Shipped()[req.GetName()] != "" {
		return status.Errorf(codes.InvalidArgument, "the policy %s comes with Coppice, and cannot be deleted", req.GetName())
	}
	_, err := m.perform(ctx, newRequest(org, req), func(p *plan) error {
		_, err := m.store.Policy(ctx, org, req.GetName())
		p.txn.DeletePolicy(req.GetName())
		return err
	})
	if err != nil {
		return err
	}
	return m.pushPolicy(ctx, org, req.GetName())
}
