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
	"github.com/coppice/coppice/services/gateway/internal/mcp"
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
	panel     func() (policy.Evaluator, error)
	decisions *lru.Cache[Question, *coppicev1.Decision]
}

func newEdition(ctx context.Context, rules *gatewayv1.Rules, secrets *inject.Session) *edition {
	decisions, _ := lru.New[Question, *coppicev1.Decision](maxCached) // Fails only for a size of zero.
	return &edition{
		rules: rules, secrets: secrets, decisions: decisions,
		hosts: sync.OnceValue(func() hosts { return newHosts(rules.GetEgress().GetAllow(), secrets.Bindings(ctx)) }),
		panel: sync.OnceValues(func() (policy.Evaluator, error) {
			if name := rules.GetEgress().GetPolicy(); name != "" && rules.GetPolicySource() == "" {
				return policy.Evaluator{}, fmt.Errorf("this session's policy, %s, has been deleted", name)
			}
			return policy.NewEvaluator(ctx, rules.GetPolicySource(), rules.GetCeilingSource())
		}),
	}
}

// decide asks the policies about an input, to which it adds what they know of the session.
func (e *edition) decide(ctx context.Context, q Question, input map[string]any) *coppicev1.Decision {
	panel, err := e.panel()
	if err != nil {
		return policy.Deny(policy.ErrorRule, status.Convert(err).Message())
	}
	subject := e.rules.GetSubject()
	input["rules"] = e.hosts().input(q.Host, q.Port)
	input["session"] = policy.SessionInput(&coppicev1.Session{
		Id: subject.GetSessionId(), Name: e.rules.GetName(), Labels: e.rules.GetLabels(),
		Organisation: subject.GetOrganisation(), Project: subject.GetProject(), User: subject.GetUser(),
	})
	return panel.Decide(ctx, input)
}

func (e *edition) evaluate(ctx context.Context, q Question) *coppicev1.Decision {
	if decision, ok := e.decisions.Get(q); ok {
		return decision
	}
	decision := e.decide(ctx, q, q.input())
	if policy.Denies(decision) && decision.GetRule() == "default" {
		if cause := e.secrets.Expired(ctx, q.Host); cause != nil {
			decision = policy.Deny(cause.Rule, cause.Reason)
		}
	}
	// A connection is never held, so to ask about one is to ask about its requests.
	if q.Action == Request && policy.Allows(decision) {
		if connection := e.evaluate(ctx, Question{Action: Connect, Host: q.Host, Port: q.Port}); !policy.Allows(connection) {
			decision = connection
		}
	}
	// A failure, such as running out of time, may not happen again.
	if decision.GetRule() != policy.ErrorRule && len(q.Path) <= maxCachedPath {
		e.decisions.Add(q, decision)
	}
	return decision
}

func (e *edition) evaluateCall(ctx context.Context, q Question, call *mcp.Call) *coppicev1.Decision {
	input := q.input()
	input["action"], input["tool"], input["arguments"] = policy.Tool, call.Tool, call.Arguments
	return e.decide(ctx, q, input)
}
