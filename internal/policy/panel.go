package policy

import (
	"context"
	"maps"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// UninspectedRule is the rule that nothing passes unseen by a policy that wants to see it.
const UninspectedRule = "uninspected"

// Panel is the policies that decide for one session.
type Panel struct {
	Own *Policy
	// Ceiling is the organisation's, or nil.
	Ceiling *Policy
}

// NewPanel compiles a session's policy and its organisation's. Either may be empty.
func NewPanel(ctx context.Context, own, ceiling string) (panel Panel, err error) {
	if panel.Own = Builtin(); own != "" {
		panel.Own, err = Compile(ctx, own)
	}
	if err == nil && ceiling != "" {
		panel.Ceiling, err = Compile(ctx, ceiling)
	}
	return panel, err
}

// Judges reports whether either policy has a rule for an action.
func (p Panel) Judges(action string) bool { return p.Own.Judges(action) || p.Ceiling.Judges(action) }

// Decide returns the stricter of the policies' answers.
func (p Panel) Decide(ctx context.Context, input map[string]any) *coppicev1.Decision {
	if p.Ceiling == nil {
		return p.Own.DecideAsOwn(ctx, input)
	}
	ceiling := p.Ceiling.DecideAsCeiling(ctx, input)
	if Denies(ceiling) || ruleFor(input["action"]) != networkRule && !p.Own.Judges(input["action"]) {
		return ceiling
	}
	// If both ask, it is the ceiling that must be answered.
	if own := p.Own.DecideAsOwn(ctx, input); Allows(ceiling) || Denies(own) {
		return own
	}
	return ceiling
}

// DecideAsOwn is Decide for a session's policy, held to what the gateway can enforce.
func (p *Policy) DecideAsOwn(ctx context.Context, input map[string]any) *coppicev1.Decision {
	decision := p.Decide(ctx, input)
	switch {
	case Asks(decision) && input["opaque"] == true:
		return Deny(decision.GetRule(), "the policy asks about this host, and an opaque connection cannot be held for approval")
	case !Denies(decision) && input["websocket"] == true && p.Judges(Tool) && !decision.GetUninspected():
		return Deny(UninspectedRule, `the policy judges tool calls, and cannot see those in a WebSocket; its decision may allow one with "uninspected": true`)
	}
	return decision
}

// DecideAsCeiling is the same for an organisation's policy. Developers choose which
// hosts are opaque, so that must not take requests out of its sight.
func (p *Policy) DecideAsCeiling(ctx context.Context, input map[string]any) *coppicev1.Decision {
	marked := map[string]any{}
	maps.Copy(marked, input)
	marked["ceiling"] = true
	decision := p.DecideAsOwn(ctx, marked)
	if Allows(decision) && input["opaque"] == true && (p.Judges("request") || p.Judges(Tool)) && !decision.GetUninspected() {
		decision = Deny(UninspectedRule, `the policy judges requests, and cannot see those in an opaque connection; its decision may allow one with "uninspected": true`)
	}
	decision.Ceiling = true
	return decision
}

// Name says which rule gave a decision, for a message.
func Name(decision *coppicev1.Decision) string {
	if decision.GetCeiling() {
		return decision.GetRule() + ", of the organisation's ceiling"
	}
	return decision.GetRule()
}

// SessionInput is a policy's `input.session`.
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
