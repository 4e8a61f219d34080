// Package enforcer applies one session's egress rules and policies. It decides whether the guest may make
// a lookup, a connection or a request, and stops those in progress when the rules no longer allow them.
package enforcer

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/approval"
	"github.com/coppice/coppice/internal/policy"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/gateway/internal/audit"
	"github.com/coppice/coppice/services/gateway/internal/inject"
	"github.com/coppice/coppice/services/gateway/internal/mcp"
)

// maxEvaluations is how many cores one session's policy can keep busy.
const maxEvaluations = 2

// Enforcer decides for one sandbox.
type Enforcer struct {
	ctx         context.Context // Ends when the sandbox is detached.
	clients     inject.Clients
	log         *audit.Log
	evaluations chan struct{}

	updateMu sync.Mutex // Held to replace current.
	current  atomic.Pointer[ruleSet]

	mu sync.Mutex
	// flows maps each flow in progress to the decision that admitted it.
	flows map[*Flow]*coppicev1.Decision
}

// Flow is a connection or request in progress.
type Flow struct {
	Query Query
	// Call, if set, is the tool call within the request that is to be checked.
	Call *mcp.Call
	// Exchange is set once secrets have been injected. A change of secrets can then stop the flow too.
	Exchange *inject.Exchange
	// HasUnsentBody is set if the body was not searched for tool calls. It reports whether some of the
	// body has yet to be sent.
	HasUnsentBody func() bool
	// Stop is called if new rules no longer allow the flow.
	Stop func(denial *coppicev1.Decision)
}

// Record returns the audit record of a decision.
func (f *Flow) Record(decision *coppicev1.Decision) *coppicev1.AuditRecord {
	record := f.Query.Record(decision)
	if f.Call != nil {
		record.Action, record.Tool = coppicev1.AuditAction_AUDIT_ACTION_TOOL_CALL, approval.OneLine(f.Call.Tool)
	}
	return record
}

// New returns an enforcer that works until ctx ends.
func New(ctx context.Context, clients inject.Clients, log *audit.Log, rules *gatewayv1.Rules) *Enforcer {
	e := &Enforcer{ctx: ctx, clients: clients, log: log, evaluations: make(chan struct{}, maxEvaluations), flows: map[*Flow]*coppicev1.Decision{}}
	e.updateMu.Lock()
	defer e.updateMu.Unlock()
	e.current.Store(newRuleSet(ctx, rules, e.watchSecrets(rules)))
	context.AfterFunc(ctx, func() {
		e.updateMu.Lock()
		secrets := e.Secrets()
		e.updateMu.Unlock()
		secrets.Close()
	})
	return e
}

// Subject identifies the session.
func (e *Enforcer) Subject() *credentialsv1.Subject { return e.current.Load().rules.GetSubject() }

// Secrets returns the session's current secrets.
func (e *Enforcer) Secrets() *inject.Session { return e.current.Load().secrets }

// Headers returns the rules that set headers in the session's requests.
func (e *Enforcer) Headers() []*coppicev1.HeaderRule {
	return e.current.Load().rules.GetEgress().GetHeaders()
}

// ResetsDenied reports whether a denied connection is reset without an explanation.
func (e *Enforcer) ResetsDenied() bool { return e.current.Load().rules.GetEgress().GetResetDenied() }

// Opaque reports whether the rules ask for a connection not to be inspected.
func (e *Enforcer) Opaque(host string, port uint16) bool {
	return e.current.Load().hostRules().opaque(host, port)
}

// IsRealHost reports whether the host rules say that an address of the synthetic range is a real host's.
func (e *Enforcer) IsRealHost(address netip.Addr) bool {
	return e.current.Load().hostRules().namesRealHost(address)
}

// Record adds to the audit log, and reports whether there was room.
func (e *Enforcer) Record(record *coppicev1.AuditRecord) bool { return e.log.Add(e.Subject(), record) }

// HasPolicy reports whether the session or its organisation has a policy, in addition to host rules.
func (e *Enforcer) HasPolicy() bool {
	rules := e.current.Load().rules
	return rules.GetPolicySource() != "" || rules.GetCeilingSource() != ""
}

// ChecksToolCalls reports whether a policy must see the session's tool calls.
func (e *Enforcer) ChecksToolCalls() bool {
	evaluator, _ := e.current.Load().evaluator() // After an error, everything is denied anyway.
	return evaluator.HasRuleFor(policy.Tool)
}

// Decide evaluates a query. The decision is shared, and must not be modified.
func (e *Enforcer) Decide(ctx context.Context, q Query) *coppicev1.Decision {
	if decision, ok := e.current.Load().decisions.Get(q); ok {
		return decision
	}
	return e.evaluateLimited(ctx, func(r *ruleSet) *coppicev1.Decision { return r.evaluate(ctx, q) })
}

func (e *Enforcer) evaluateLimited(ctx context.Context, evaluate func(*ruleSet) *coppicev1.Decision) *coppicev1.Decision {
	select {
	case e.evaluations <- struct{}{}:
		defer func() { <-e.evaluations }()
		return evaluate(e.current.Load())
	case <-ctx.Done():
		return policy.Deny(policy.ErrorRule, "the request ended before the policy was evaluated")
	}
}

func (e *Enforcer) evaluateFlow(ctx context.Context, f *Flow) *coppicev1.Decision {
	if f.Exchange != nil {
		if refusal := f.Exchange.CheckSecrets(ctx, e.Secrets()); refusal != nil {
			return policy.Deny(refusal.Rule, refusal.Reason)
		}
	}
	switch {
	case f.Call != nil:
		return e.evaluateLimited(ctx, func(r *ruleSet) *coppicev1.Decision { return r.evaluateCall(ctx, f.Query, f.Call) })
	case f.HasUnsentBody == nil:
		return e.Decide(ctx, f.Query)
	case f.HasUnsentBody() && e.ChecksToolCalls():
		return policyChanged()
	}
	return &coppicev1.Decision{Verdict: coppicev1.Verdict_VERDICT_ALLOW}
}

func policyChanged() *coppicev1.Decision {
	return policy.Deny("policy-changed", "the policy has changed since the request began; send it again")
}

// Admit decides on a flow. Unless it is denied, the flow is checked again after every change of rules,
// until release is called.
func (e *Enforcer) Admit(ctx context.Context, f *Flow) (decision *coppicev1.Decision, release func()) {
	for {
		before := e.current.Load()
		if decision = e.evaluateFlow(ctx, f); policy.Denies(decision) {
			return decision, func() {}
		}
		e.mu.Lock()
		// If the rules have changed meanwhile, recheckFlows has missed this flow, so evaluate it again.
		unchanged := e.current.Load() == before
		if unchanged {
			e.flows[f] = decision
		}
		e.mu.Unlock()
		if unchanged {
			return decision, func() { e.untrack(f) }
		}
	}
}

// Readmit is like Admit, for a flow that replaces one that was admitted with an earlier decision. It
// returns a denial if that decision no longer holds.
func (e *Enforcer) Readmit(ctx context.Context, f *Flow, was *coppicev1.Decision) (denial *coppicev1.Decision, release func()) {
	decision, release := e.Admit(ctx, f)
	return reasonToStop(f, was, decision), release
}

// reasonToStop returns a denial if a flow that was admitted with one decision cannot continue under the
// new one.
func reasonToStop(f *Flow, was, now *coppicev1.Decision) *coppicev1.Decision {
	switch {
	case policy.Denies(now):
		return now
	case f.Query.Action == Request && (policy.Stricter(now, was) || needsNewApproval(now, was)):
		return policyChanged()
	}
	return nil
}

// needsNewApproval reports whether a different rule now asks for approval. An approval covers only the
// rule that asked for it.
func needsNewApproval(now, was *coppicev1.Decision) bool {
	return policy.Asks(now) && (now.GetRule() != was.GetRule() || now.GetCeiling() != was.GetCeiling())
}

func (e *Enforcer) untrack(f *Flow) (tracked bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	_, tracked = e.flows[f]
	delete(e.flows, f)
	return tracked
}

// Configure replaces the rules, and stops the flows that they deny. An older revision is ignored.
func (e *Enforcer) Configure(rules *gatewayv1.Rules) {
	e.updateMu.Lock()
	old := e.current.Load()
	if rules.GetRevision() < old.rules.GetRevision() || e.ctx.Err() != nil {
		e.updateMu.Unlock()
		return
	}
	secrets := old.secrets
	if !slices.Equal(rules.GetEgress().GetSecrets(), old.rules.GetEgress().GetSecrets()) || !proto.Equal(rules.GetSubject(), old.rules.GetSubject()) {
		secrets = secrets.WithSecrets(rules.GetSubject(), rules.GetEgress().GetSecrets())
	}
	e.current.Store(newRuleSet(e.ctx, rules, secrets))
	e.updateMu.Unlock()

	if secrets != old.secrets {
		old.secrets.Close()
	}
	e.recheckFlows()
}

func (e *Enforcer) watchSecrets(rules *gatewayv1.Rules) *inject.Session {
	return inject.New(e.clients, rules.GetSubject(), rules.GetEgress().GetSecrets(), func() {
		e.updateMu.Lock()
		defer e.updateMu.Unlock()
		old := e.current.Load()
		e.current.Store(newRuleSet(e.ctx, old.rules, old.secrets))
		go e.recheckFlows()
	})
}

// recheckFlows evaluates all flows again, and stops those that are no longer allowed.
func (e *Enforcer) recheckFlows() {
	e.mu.Lock()
	flows := maps.Clone(e.flows)
	e.mu.Unlock()
	// Reuse a failure, or a policy that times out would do so once for each flow.
	var failure *coppicev1.Decision
	for f, was := range flows {
		decision := failure
		if decision == nil {
			decision = e.evaluateFlow(e.ctx, f)
		}
		if decision.GetRule() == policy.ErrorRule {
			failure = decision
		}
		if denial := reasonToStop(f, was, decision); denial != nil && e.untrack(f) && e.ctx.Err() == nil {
			f.Stop(denial)
			e.Record(f.Record(denial))
		}
	}
}
