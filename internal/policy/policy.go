// Package policy compiles and evaluates the Rego that decides what a session may
// do. docs/egress.md describes its input and result, which are frozen.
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
	// ErrorRule is the rule of a denial that came of a failure, not of an answer.
	ErrorRule = "error"

	timeLimit = time.Second
	// maxText bounds a rule's name and a reason, which go into every audit record.
	maxText = 1024
)

// Policy is compiled Rego. It is safe for concurrent use.
type Policy struct {
	query rego.PreparedEvalQuery
}

// Decide evaluates the policy. Anything but a well-formed "allow" denies.
func (p *Policy) Decide(ctx context.Context, input map[string]any) *coppicev1.Decision {
	value, err := ast.InterfaceToValue(input)
	if err != nil {
		return Deny(ErrorRule, "the policy's input is not JSON: "+err.Error())
	}
	ctx, cancel := context.WithTimeout(ctx, timeLimit)
	defer cancel()
	results, err := p.query.Eval(ctx, rego.EvalParsedInput(value))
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

// readDecision ignores keys that it does not know, so that results can grow.
func readDecision(result any) *coppicev1.Decision {
	fields, _ := result.(map[string]any)
	rule, _ := fields["rule"].(string)
	reason, _ := fields["reason"].(string)
	if rule == "" {
		rule = "policy"
	}
	switch fields["verdict"] {
	case "allow":
		return &coppicev1.Decision{Verdict: coppicev1.Verdict_VERDICT_ALLOW, Rule: clip(rule), Reason: clip(reason)}
	case "deny":
		if reason == "" {
			reason = "the policy denies this"
		}
		return Deny(rule, reason)
	}
	return Deny(ErrorRule, `the policy's decision must be an object whose "verdict" is "allow" or "deny"`)
}

// Deny returns a denial.
func Deny(rule, reason string) *coppicev1.Decision {
	return &coppicev1.Decision{Verdict: coppicev1.Verdict_VERDICT_DENY, Rule: clip(rule), Reason: clip(reason)}
}

// Allows reports whether a decision lets its subject go ahead.
func Allows(decision *coppicev1.Decision) bool {
	return decision.GetVerdict() == coppicev1.Verdict_VERDICT_ALLOW
}

func clip(text string) string {
	return strings.Clone(strings.ToValidUTF8(text[:min(len(text), maxText)], ""))
}
