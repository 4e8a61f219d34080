package enforcer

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
	"github.com/coppice/coppice/services/gateway/internal/mcp"
)

const (
	maxCached     = 1024
	maxCachedPath = 512
)

// needsNormalPath denies a verbatim path that a policy would judge. A new request is then decided again
// with its path normalised, so only one that is already under way ends with this denial.
var needsNormalPath = policyChanged()

// NeedsNormalPath reports whether a query was denied only because its path is verbatim.
func NeedsNormalPath(decision *coppicev1.Decision) bool { return decision == needsNormalPath }

// ruleSet is one version of a session's rules and secrets, with a cache of the decisions made under it.
// Any change replaces it. Policies are compiled on first use.
type ruleSet struct {
	rules     *gatewayv1.Rules
	secrets   *inject.Session
	hostRules func() hostRules
	evaluator func() (policy.Evaluator, error)
	decisions *lru.Cache[Query, *coppicev1.Decision]
}

func newRuleSet(ctx context.Context, rules *gatewayv1.Rules, secrets *inject.Session) *ruleSet {
	decisions, _ := lru.New[Query, *coppicev1.Decision](maxCached) // Fails only for a size of zero.
	return &ruleSet{
		rules: rules, secrets: secrets, decisions: decisions,
		hostRules: sync.OnceValue(func() hostRules { return newHostRules(rules.GetEgress().GetAllow(), secrets.Bindings(ctx)) }),
		evaluator: sync.OnceValues(func() (policy.Evaluator, error) {
			if name := rules.GetEgress().GetPolicy(); name != "" && rules.GetPolicySource() == "" {
				return policy.Evaluator{}, fmt.Errorf("this session's policy, %s, has been deleted", name)
			}
			return policy.NewEvaluator(ctx, rules.GetPolicySource(), rules.GetCeilingSource())
		}),
	}
}

// decide adds the session and its matching host rules to the input, and evaluates the policies.
func (r *ruleSet) decide(ctx context.Context, q Query, input map[string]any) *coppicev1.Decision {
	evaluator, err := r.evaluator()
	if err != nil {
		return policy.Deny(policy.ErrorRule, status.Convert(err).Message())
	}
	subject := r.rules.GetSubject()
	input["rules"] = r.hostRules().input(q.Host, q.Port)
	input["session"] = policy.SessionInput(&coppicev1.Session{
		Id: subject.GetSessionId(), Name: r.rules.GetName(), Labels: r.rules.GetLabels(),
		Organisation: subject.GetOrganisation(), Project: subject.GetProject(), User: subject.GetUser(),
	})
	if q.Verbatim && evaluator.ReadsPath(ctx, input) {
		return needsNormalPath
	}
	return evaluator.Decide(ctx, input)
}

func (r *ruleSet) evaluate(ctx context.Context, q Query) *coppicev1.Decision {
	if decision, ok := r.decisions.Get(q); ok {
		return decision
	}
	decision := r.decide(ctx, q, q.input())
	if policy.Denies(decision) && decision.GetRule() == "default" {
		if cause := r.secrets.Expired(ctx, q.Host); cause != nil {
			decision = policy.Deny(cause.Rule, cause.Reason)
		}
	}
	// A connection cannot wait for approval, so if the policy asks about one, its requests wait instead.
	if q.Action == Request && policy.Allows(decision) {
		if connection := r.evaluate(ctx, Query{Action: Connect, Host: q.Host, Port: q.Port}); !policy.Allows(connection) {
			decision = connection
		}
	}
	// An approver judges the path too.
	if q.Verbatim && policy.Asks(decision) {
		decision = needsNormalPath
	}
	// Do not cache a failure, such as a timeout, which may not happen again.
	if decision.GetRule() != policy.ErrorRule && ctx.Err() == nil && len(q.Path) <= maxCachedPath {
		r.decisions.Add(q, decision)
	}
	return decision
}

func (r *ruleSet) evaluateCall(ctx context.Context, q Query, call *mcp.Call) *coppicev1.Decision {
	input := q.input()
	input["action"], input["tool"], input["arguments"] = policy.Tool, call.Tool, call.Arguments
	return r.decide(ctx, q, input)
}
