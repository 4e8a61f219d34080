// Package policies stores an organisation's policies and its ceiling, and keeps the egress rules
// of its sandboxes up to date.
package policies

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/policy"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/store"
	"github.com/coppice/coppice/services/scheduler/internal/store/policystore"
)

// Manager works on the policies of all organisations.
type Manager struct {
	Store  *store.Store
	Fleet  *fleet.Fleet
	Grants credentialsv1.GrantServiceClient
}

// Set stores a policy, and returns once the sandboxes that use it enforce it.
func (m *Manager) Set(ctx context.Context, org string, req *coppicev1.SetPolicyRequest) (*coppicev1.Policy, error) {
	if _, err := policy.Compile(ctx, req.GetSource()); err != nil {
		return nil, status.Error(codes.InvalidArgument, status.Convert(err).Message())
	}
	err := m.change(ctx, org, req, uses(req.GetName()), func(txn *store.Txn) error {
		policystore.Put(txn.Database(), &coppicev1.Policy{Name: req.GetName(), Source: req.GetSource(), UpdateTime: timestamppb.Now()})
		return nil
	})
	if err != nil {
		return nil, err
	}
	return m.Store.Policies.Get(ctx, org, req.GetName())
}

// Delete removes a policy. The sessions that use it are then denied all egress.
func (m *Manager) Delete(ctx context.Context, org string, req *coppicev1.DeletePolicyRequest) error {
	if policy.Shipped()[req.GetName()] != "" {
		return status.Errorf(codes.InvalidArgument, "the policy %s comes with Coppice, and cannot be deleted", req.GetName())
	}
	return m.change(ctx, org, req, uses(req.GetName()), func(txn *store.Txn) error {
		_, err := m.Store.Policies.Get(ctx, org, req.GetName())
		policystore.Delete(txn.Database(), req.GetName())
		return err
	})
}

// SetCeiling stores the policy that limits all of an organisation's sessions, and returns once they enforce it.
func (m *Manager) SetCeiling(ctx context.Context, org string, req *coppicev1.SetCeilingRequest) (*coppicev1.Policy, error) {
	ceiling := &coppicev1.Policy{Name: req.GetName(), Source: req.GetSource(), UpdateTime: timestamppb.Now()}
	if req.GetName() != "" {
		named, err := m.Store.Policies.Get(ctx, org, req.GetName())
		if err != nil {
			return nil, err
		}
		ceiling.Source = named.GetSource()
	}
	if _, err := policy.Compile(ctx, ceiling.GetSource()); err != nil {
		return nil, err
	}
	return ceiling, m.changeCeiling(ctx, org, req, ceiling)
}

// DeleteCeiling removes the ceiling, so that each session follows only its own policy.
func (m *Manager) DeleteCeiling(ctx context.Context, org string, req *coppicev1.DeleteCeilingRequest) error {
	return m.changeCeiling(ctx, org, req, nil)
}

func (m *Manager) changeCeiling(ctx context.Context, org string, req idempotency.Request, ceiling *coppicev1.Policy) error {
	return m.change(ctx, org, req, func(*store.Session) bool { return true }, func(txn *store.Txn) error {
		policystore.PutCeiling(txn.Database(), ceiling)
		return nil
	})
}

// change writes a request's changes once, and then sends the affected sandboxes their new rules.
func (m *Manager) change(ctx context.Context, org string, req idempotency.Request, affected func(*store.Session) bool, plan func(*store.Txn) error) error {
	if _, err := idempotency.Once(ctx, m.Store, org, req, func(txn *store.Txn, _ *recordv1.Receipt) error { return plan(txn) }); err != nil {
		return err
	}
	return m.pushToAll(ctx, org, affected)
}

func uses(name string) func(*store.Session) bool {
	return func(session *store.Session) bool { return session.GetEgress().GetPolicy() == name }
}
