package lifecycle

import (
	"cmp"
	"context"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/policy"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Update changes a session's settings, and returns once its sandbox follows them.
func (m *Manager) Update(ctx context.Context, org string, req *coppicev1.UpdateSessionRequest) (*coppicev1.Session, error) {
	changed, _, err := m.change(ctx, newRequest(org, req), req.GetSession(), func(p *plan, session *store.Session) error {
		before := session.GetEgress()
		if err := applyUpdate(p.txn, session, req); err != nil {
			return err
		}
		// A secret or policy that has gone since it was granted stops no other change.
		added := slices.DeleteFunc(slices.Clone(session.GetEgress().GetSecrets()), func(name string) bool { return slices.Contains(before.GetSecrets(), name) })
		if err := m.checkEgress(ctx, session, session.GetEgress().GetPolicy() != before.GetPolicy(), added); err != nil {
			return err
		}
		session.Record.RulesRevision++
		p.txn.PutSession(session)
		addEvent(p.txn, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_UPDATED})
		return nil
	})
	if err != nil {
		return nil, err
	}
	session, err := m.await(ctx, org, changed.GetId(), idle)
	if err != nil {
		return nil, err
	}
	return session.Session, m.pushRules(ctx, session)
}

func applyUpdate(txn *store.Txn, session *store.Session, req *coppicev1.UpdateSessionRequest) error {
	if len(req.GetUpdateMask().GetPaths()) == 0 {
		return status.Error(codes.InvalidArgument, "update_mask is empty: name the settings to change")
	}
	egress := cmp.Or(proto.CloneOf(session.GetEgress()), &coppicev1.Egress{})
	for _, path := range req.GetUpdateMask().GetPaths() {
		switch path {
		case "labels":
			txn.Relabel(session, req.GetLabels())
		case "egress":
			proto.Reset(egress)
			proto.Merge(egress, req.GetEgress())
		case "egress.allow":
			egress.Allow = req.GetEgress().GetAllow()
		case "egress.secrets":
			egress.Secrets = req.GetEgress().GetSecrets()
		case "egress.policy":
			egress.Policy = req.GetEgress().GetPolicy()
		default:
			return status.Errorf(codes.InvalidArgument, "%.80q cannot be updated: use labels, egress, egress.allow, egress.secrets or egress.policy", path)
		}
	}
	session.Egress = egress
	return nil
}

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

// DeletePolicy removes a policy. The sessions that use it are denied everything.
func (m *Manager) DeletePolicy(ctx context.Context, org string, req *coppicev1.DeletePolicyRequest) error {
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
