// Package policy compiles and evaluates the Rego that decides what a session may do. Its input and
// result are a stable interface, described in docs/policy.md.
package policy

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/open-policy-agent/opa/v1/ast"
	"github.com/open-policy-agent/opa/v1/rego"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// ErrorRule is the rule name of a denial caused by an evaluation error.
	ErrorRule = "error"

	timeLimit = time.Second
	// maxText bounds a rule's name and a reason, which go into every audit record.
	maxText = 1024
)

// Each of these actions has a rule of its own, so a policy decides only the kinds of action that
// its author wrote rules for. All other actions use networkRule.
const (
	Command   = "command"
	File      = "file"
	Lifecycle = "lifecycle"
	Tool      = "tool"

	networkRule = "decision"
)

func ruleFor(action any) string {
	switch action {
	case Command, File, Lifecycle, Tool:
		return fmt.Sprint(action, "_", networkRule)
	}
	return networkRule
}

// Policy is compiled Rego. It is safe for concurrent use.
type Policy struct {
	// queries holds the decision rules that the policy defines, by name.
	queries map[string]rego.PreparedEvalQuery
}

// HasRuleFor reports whether the policy, which may be nil, has a rule for an action.
func (p *Policy) HasRuleFor(action any) bool {
	if p == nil {
		return false
	}
	_, defined := p.queries[ruleFor(action)]
	return defined
}

// Decide evaluates the policy. Anything but a well-formed "allow" or "ask" denies.
func (p *Policy) Decide(ctx context.Context, input map[string]any) *coppicev1.Decision {
	rule := ruleFor(input["action"])
	query, defined := p.queries[rule]
	if !defined && rule != networkRule {
		return &coppicev1.Decision{Verdict: coppicev1.Verdict_VERDICT_ALLOW, Rule: "default", Reason: "the policy has no " + rule}
	} else if !defined {
		query = Builtin().queries[rule]
	}
	value, err := ast.InterfaceToValue(input)
	if err != nil {
		return Deny(ErrorRule, "the policy's input is not JSON: "+err.Error())
	}
	ctx, cancel := context.WithTimeout(ctx, timeLimit)
	defer cancel()
	results, err := query.Eval(ctx, rego.EvalParsedInput(value))
	switch {
	case err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded):
		return Deny(ErrorRule, fmt.Sprintf("the policy did not answer within %s", timeLimit))
	case err != nil:
		return Deny(ErrorRule, "the policy failed: "+err.Error())
	case len(results) == 0:
		return Deny("default", "the policy has no decision for this")
	}
	return readDecision(results[0].Expressions[0].Value)
}

// readDecision ignores unknown keys, so that later versions can add some.
func readDecision(result any) *coppicev1.Decision {
	fields, _ := result.(map[string]any)
	rule, _ := fields["rule"].(string)
	reason, _ := fields["reason"].(string)
	if rule == "" {
		rule = "policy"
	}
	decision := &coppicev1.Decision{Rule: truncate(rule), Reason: truncate(reason), Uninspected: fields["uninspected"] == true}
	switch fields["verdict"] {
	case "allow":
		decision.Verdict = coppicev1.Verdict_VERDICT_ALLOW
		return decision
	case "ask":
		decision.Verdict = coppicev1.Verdict_VERDICT_ASK
		return decision
	case "deny":
		if reason == "" {
			reason = "the policy denies this"
		}
		return Deny(rule, reason)
	}
	return Deny(ErrorRule, `the policy's decision must be an object whose "verdict" is "allow", "ask" or "deny"`)
}

// Deny returns a denial.
func Deny(rule, reason string) *coppicev1.Decision {
	return &coppicev1.Decision{Verdict: coppicev1.Verdict_VERDICT_DENY, Rule: truncate(rule), Reason: truncate(reason)}
}

// Allows reports whether a decision allows the action.
func Allows(decision *coppicev1.Decision) bool {
	return decision.GetVerdict() == coppicev1.Verdict_VERDICT_ALLOW
}

// Asks reports whether a decision requires a person's approval.
func Asks(decision *coppicev1.Decision) bool {
	return decision.GetVerdict() == coppicev1.Verdict_VERDICT_ASK
}

// Denies reports whether a decision neither allows nor asks.
func Denies(decision *coppicev1.Decision) bool { return !Allows(decision) && !Asks(decision) }

// Stricter reports whether a is stricter than b.
func Stricter(a, b *coppicev1.Decision) bool {
	return Denies(a) && !Denies(b) || Asks(a) && Allows(b)
}

func truncate(text string) string {
	return strings.Clone(strings.ToValidUTF8(text[:min(len(text), maxText)], ""))
}
