package policies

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
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// parallelPushes bounds the calls to nodes when a policy changes.
const parallelPushes = 16

// Subject identifies a session to the services that keep and inject secrets.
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

// Placeholders returns the environment variables that stand in for a session's secrets.
func Placeholders(session *store.Session) map[string]string {
	env := map[string]string{}
	for _, name := range session.GetEgress().GetSecrets() {
		env[name] = placeholder.For(Subject(session).GetLineageId(), name)
	}
	return env
}

// Rules returns what a gateway must know of a session. The revision is the sum of two counters
// that only grow, so a node can tell newer rules from older ones.
func (m *Manager) Rules(ctx context.Context, session *store.Session) (*gatewayv1.Rules, error) {
	applied, err := m.Store.Policies.ForSession(ctx, session.Session)
	return &gatewayv1.Rules{
		Revision:      session.Record.GetRulesRevision() + applied.Revision,
		Subject:       Subject(session),
		Name:          session.GetName(),
		Labels:        session.GetLabels(),
		Egress:        session.GetEgress(),
		PolicySource:  applied.Own.GetSource(),
		CeilingSource: applied.Ceiling.GetSource(),
	}, err
}

// Push sends the session's current rules and snapshot schedule to its sandbox, if it has one. A
// node that misses them gets them after its next report.
func (m *Manager) Push(ctx context.Context, session *store.Session) error {
	if !state.HasSandbox(session.GetState()) {
		return nil
	}
	rules, err := m.Rules(ctx, session)
	if err != nil {
		return err
	}
	err = m.Fleet.Call(ctx, session.GetNode(), func(node nodev1.SandboxServiceClient) error {
		_, err := node.ConfigureSandbox(ctx, &nodev1.ConfigureSandboxRequest{Ref: session.Sandbox(), Rules: rules, Schedule: session.GetSnapshotSchedule()})
		return err
	})
	if status.Code(err) == codes.NotFound {
		return nil
	}
	return err
}

// pushToAll calls Push for each affected session of an organisation, once its operation has ended.
func (m *Manager) pushToAll(ctx context.Context, org string, affected func(*store.Session) bool) error {
	// This list is read first, because an operation that ends moves its session from it to a node's list.
	active, err := m.Store.Pending(ctx, org)
	if err != nil {
		return err
	}
	for _, node := range m.Fleet.List() {
		placed, err := m.Store.PlacedOn(ctx, org, node.GetId())
		if err != nil {
			return err
		}
		active = append(active, placed...)
	}
	found, err := m.Store.Sessions(ctx, org, active)
	var pushes errgroup.Group
	pushes.SetLimit(parallelPushes)
	for id, session := range found {
		if !affected(session) {
			continue
		}
		pushes.Go(func() error {
			session, err := m.Store.AwaitSession(ctx, org, id, (*store.Session).Idle)
			if status.Code(err) == codes.NotFound {
				return nil
			} else if err != nil {
				return err
			}
			return m.Push(ctx, session)
		})
	}
	return cmp.Or(pushes.Wait(), err)
}

// CheckEgress validates a session's host rules, and checks that a newly named policy and newly granted secrets exist.
func (m *Manager) CheckEgress(ctx context.Context, session *store.Session, newPolicy bool, newSecrets []string) error {
	egress := session.GetEgress()
	if err := cmp.Or(policy.CheckRules(egress.GetAllow()), policy.CheckHeaders(egress)); err != nil {
		return err
	}
	if newPolicy && egress.GetPolicy() != "" {
		if _, err := m.Store.Policies.Get(ctx, session.GetOrganisation(), egress.GetPolicy()); err != nil {
			return err
		}
	}
	if len(newSecrets) == 0 {
		return nil
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	watch, err := m.Grants.WatchGrants(ctx, &credentialsv1.WatchGrantsRequest{Subject: Subject(session), Names: newSecrets, WithoutValues: true})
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
