package judge

import (
	"context"
	"fmt"
	"sync"

	lru "github.com/hashicorp/golang-lru/v2"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/policy"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/gateway/internal/inject"
)

const (
	maxCached     = 1024
	maxCachedPath = 512
)

// edition is a session's rules and secrets between two changes, with the decisions
// made under them. It compiles and indexes nothing until it is asked.
type edition struct {
	rules     *gatewayv1.Rules
	secrets   *inject.Session
	hosts     func() hosts
	policy    func() (*policy.Policy, error)
	decisions *lru.Cache[Question, *coppicev1.Decision]
}

func newEdition(ctx context.Context, rules *gatewayv1.Rules, secrets *inject.Session) *edition {
	decisions, _ := lru.New[Question, *coppicev1.Decision](maxCached) // Fails only for a size of zero.
	return &edition{
		rules: rules, secrets: secrets, decisions: decisions,
		hosts: sync.OnceValue(func() hosts { return newHosts(rules.GetEgress().GetAllow(), secrets.Bindings(ctx)) }),
		policy: sync.OnceValues(func() (*policy.Policy, error) {
			switch name := rules.GetEgress().GetPolicy(); {
			case rules.GetPolicySource() != "":
				return policy.Compile(ctx, rules.GetPolicySource())
			case name != "":
				return nil, fmt.Errorf("this session's policy, %s, has been deleted", name)
			}
			return policy.Builtin(), nil
		}),
	}
}

func (e *edition) evaluate(ctx context.Context, q Question) *coppicev1.Decision {
	compiled, err := e.policy()
	if err != nil {
		return policy.Deny(policy.ErrorRule, status.Convert(err).Message())
	}
	subject, labels := e.rules.GetSubject(), map[string]any{}
	for key, value := range e.rules.GetLabels() {
		labels[key] = value
	}
	input := q.input()
	input["rules"] = e.hosts().input(q.Host, q.Port)
	input["session"] = map[string]any{
		"id": subject.GetSessionId(), "name": e.rules.GetName(), "labels": labels,
		"organisation": subject.GetOrganisation(), "project": subject.GetProject(), "user": subject.GetUser(),
	}
	decision := compiled.Decide(ctx, input)
	if !policy.Allows(decision) && decision.GetRule() == "default" {
		if cause := e.secrets.Expired(ctx, q.Host); cause != nil {
			decision = policy.Deny(cause.Rule, cause.Reason)
		}
	}
	// A failure, such as running out of time, may not happen again.
	if decision.GetRule() != policy.ErrorRule && len(q.Path) <= maxCachedPath {
		e.decisions.Add(q, decision)
	}
	return decision
}
