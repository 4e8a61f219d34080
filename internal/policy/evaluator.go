package policy

import (
	"context"
	"maps"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// UninspectedRule denies traffic that a policy has rules for but cannot inspect.
const UninspectedRule = "uninspected"

// Evaluator combines a session's policy with its organisation's ceiling policy.
type Evaluator struct {
	Session *Policy
	// Ceiling is nil if the organisation has none.
	Ceiling *Policy
}

// NewEvaluator compiles a session's policy and its organisation's. Either source may be empty.
func NewEvaluator(ctx context.Context, session, ceiling string) (evaluator Evaluator, err error) {
	if evaluator.Session = Builtin(); session != "" {
		evaluator.Session, err = Compile(ctx, session)
	}
	if err == nil && ceiling != "" {
		evaluator.Ceiling, err = Compile(ctx, ceiling)
	}
	return evaluator, err
}

// HasRuleFor reports whether either policy has a rule for an action.
func (e Evaluator) HasRuleFor(action string) bool {
	return e.Session.HasRuleFor(action) || e.Ceiling.HasRuleFor(action)
}

// Decide returns the stricter of the two policies' decisions.
func (e Evaluator) Decide(ctx context.Context, input map[string]any) *coppicev1.Decision {
	if e.Ceiling == nil {
		return e.Session.DecideAsSession(ctx, input)
	}
	ceiling := e.Ceiling.DecideAsCeiling(ctx, input)
	if Denies(ceiling) || ruleFor(input["action"]) != networkRule && !e.Session.HasRuleFor(input["action"]) {
		return ceiling
	}
	// If both ask for approval, the ceiling's decision wins.
	if session := e.Session.DecideAsSession(ctx, input); Allows(ceiling) || Denies(session) {
		return session
	}
	return ceiling
}

// DecideAsSession is Decide for a session's policy. It turns decisions that the gateway cannot
// enforce into denials.
func (p *Policy) DecideAsSession(ctx context.Context, input map[string]any) *coppicev1.Decision {
	decision := p.Decide(ctx, input)
	switch {
	case Asks(decision) && input["opaque"] == true:
		return Deny(decision.GetRule(), "the policy asks about this host, and an opaque connection cannot be held for approval")
	case !Denies(decision) && input["websocket"] == true && p.HasRuleFor(Tool) && !decision.GetUninspected():
		return Deny(UninspectedRule, `the policy judges tool calls, and cannot see those in a WebSocket; its decision may allow one with "uninspected": true`)
	}
	return decision
}

// DecideAsCeiling is DecideAsSession for an organisation's policy. Developers choose which hosts
// are opaque, so it also denies opaque connections that would bypass the policy's request rules.
func (p *Policy) DecideAsCeiling(ctx context.Context, input map[string]any) *coppicev1.Decision {
	decision := p.DecideAsSession(ctx, ceilingInput(input))
	if Allows(decision) && input["opaque"] == true && (p.HasRuleFor("request") || p.HasRuleFor(Tool)) && !decision.GetUninspected() {
		decision = Deny(UninspectedRule, `the policy judges requests, and cannot see those in an opaque connection; its decision may allow one with "uninspected": true`)
	}
	decision.Ceiling = true
	return decision
}

func ceilingInput(input map[string]any) map[string]any {
	marked := map[string]any{}
	maps.Copy(marked, input)
	marked["ceiling"] = true
	return marked
}

// RuleName describes the rule behind a decision, for use in a message.
func RuleName(decision *coppicev1.Decision) string {
	if decision.GetCeiling() {
		return decision.GetRule() + ", of the organisation's ceiling"
	}
	return decision.GetRule()
}

// SessionInput returns a policy's `input.session`.
func SessionInput(session *coppicev1.Session) map[string]any {
	labels := map[string]any{}
	for key, value := range session.GetLabels() {
		labels[key] = value
	}
	return map[string]any{
		"id": session.GetId(), "name": session.GetName(), "labels": labels,
		"organisation": session.GetOrganisation(), "project": session.GetProject(), "user": session.GetUser(),
	}
}
