package lifecycle

import (
	"cmp"
	"context"
	"slices"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/placeholder"
	"github.com/coppice/coppice/internal/policy"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// parallelPushes bounds the calls to nodes when a policy changes.
const parallelPushes = 16

// Subject says who a session is, to the services that keep and inject secrets.
func Subject(session *store.Session) *credentialsv1.Subject {
	return &credentialsv1.Subject{
		Organisation: session.GetOrganisation(),
		SessionId:    session.GetId(),
		LineageId:    cmp.Or(session.Record.GetLineageId(), session.GetId()),
		Ancestors:    session.Record.GetAncestors(),
		Project:      session.GetProject(),
		User:         session.GetUser(),
	}
}

// Placeholders is a variable for each of a session's secrets.
func Placeholders(session *store.Session) map[string]string {
	env := map[string]string{}
	for _, name := range session.GetEgress().GetSecrets() {
		env[name] = placeholder.For(Subject(session).GetLineageId(), name)
	}
	return env
}

// rules is what a gateway must know of a session. Its revision is the sum of two
// counts that only grow, so a node can tell newer rules from older.
func (m *Manager) rules(ctx context.Context, session *store.Session) (*gatewayv1.Rules, error) {
	policies, err := m.store.PoliciesOver(ctx, session.Session)
	return &gatewayv1.Rules{
		Revision:      session.Record.GetRulesRevision() + policies.Revision,
		Subject:       Subject(session),
		Name:          session.GetName(),
		Labels:        session.GetLabels(),
		Egress:        session.GetEgress(),
		PolicySource:  policies.Own.GetSource(),
		CeilingSource: policies.Ceiling.GetSource(),
	}, err
}

// pushRules gives the session's sandbox, if it has one, its present rules and
// schedule. A node that misses this gets them after its next report.
func (m *Manager) pushRules(ctx context.Context, session *store.Session) error {
	if !hasSandbox(session.GetState()) {
		return nil
	}
	rules, err := m.rules(ctx, session)
	if err != nil {
		return err
	}
	err = m.fleet.Call(ctx, session.GetNode(), func(node nodev1.SandboxServiceClient) error {
		_, err := node.ConfigureSandbox(ctx, &nodev1.ConfigureSandboxRequest{Ref: session.Sandbox(), Rules: rules, Schedule: session.GetSnapshotSchedule()})
		return err
	})
	if status.Code(err) == codes.NotFound {
		return nil
	}
	return err
}

// pushPolicy gives a policy's new state to the sandboxes that use it.
func (m *Manager) pushPolicy(ctx context.Context, org, name string) error {
	return m.pushTo(ctx, org, func(session *store.Session) bool { return session.GetEgress().GetPolicy() == name })
}

// pushTo is pushRules for some of an organisation's sandboxes.
func (m *Manager) pushTo(ctx context.Context, org string, concerned func(*store.Session) bool) error {
	// Read first, as an operation that ends moves its session from here to a node.
	awake, err := m.store.Pending(ctx, org)
	if err != nil {
		return err
	}
	for _, node := range m.fleet.List() {
		placed, err := m.store.PlacedOn(ctx, org, node.GetId())
		if err != nil {
			return err
		}
		awake = append(awake, placed...)
	}
	sessions, err := m.store.Sessions(ctx, org, awake)
	var pushes errgroup.Group
	pushes.SetLimit(parallelPushes)
	for id, session := range sessions {
		if !concerned(session) {
			continue
		}
		pushes.Go(func() error {
			session, err := m.await(ctx, org, id, idle)
			if status.Code(err) == codes.NotFound {
				return nil
			} else if err != nil {
				return err
			}
			return m.pushRules(ctx, session)
		})
	}
	return cmp.Or(pushes.Wait(), err)
}

// checkEgress refuses bad host rules, and a policy or secret that is not there.
func (m *Manager) checkEgress(ctx context.Context, session *store.Session, newPolicy bool, newSecrets []string) error {
	egress := session.GetEgress()
	if err := cmp.Or(policy.CheckRules(egress.GetAllow()), policy.CheckHeaders(egress)); err != nil {
		return err
	}
	if newPolicy && egress.GetPolicy() != "" {
		if _, err := m.store.Policy(ctx, session.GetOrganisation(), egress.GetPolicy()); err != nil {
			return err
		}
	}
	if len(newSecrets) == 0 {
		return nil
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	watch, err := m.peers.Grants.WatchGrants(ctx, &credentialsv1.WatchGrantsRequest{Subject: Subject(session), Names: newSecrets, WithoutValues: true})
	if err != nil {
		return err
	}
	found, err := watch.Recv()
	if err != nil {
		return err
	}
	for _, name := range newSecrets {
		if !slices.ContainsFunc(found.GetGrants(), func(grant *credentialsv1.Grant) bool { return grant.GetSecret().GetName() == name }) {
			return status.Errorf(codes.NotFound, "there is no secret %s for this session: set it first, in a scope that the session is in", name)
		}
	}
	return nil
}
