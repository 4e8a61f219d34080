// Package judge holds one session's rules. It answers whether the guest may do
// something, and stops what is under way when the answer changes.
package judge

import (
	"context"
	"maps"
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

// Judge decides for one sandbox.
type Judge struct {
	life        context.Context
	clients     inject.Clients
	log         *audit.Log
	evaluations chan struct{}

	changing sync.Mutex // Held to replace current.
	current  atomic.Pointer[edition]

	mu sync.Mutex
	// flows holds the decision that each began with.
	flows map[*Flow]*coppicev1.Decision
}

// Flow is a connection or request that is under way.
type Flow struct {
	Question Question
	// Call, if set, is what to judge: one of the request's tool calls.
	Call *mcp.Call
	// Exchange is set once it is ready to be sent. A change of secrets may then end it too.
	Exchange *inject.Exchange
	// Unsent is set if its body was not searched for tool calls, and says whether any is left to send.
	Unsent func() bool
	// Stop is called if a change of rules makes the answer stricter.
	Stop func(denial *coppicev1.Decision)
}

// Record returns the audit record of an answer.
func (f *Flow) Record(decision *coppicev1.Decision) *coppicev1.AuditRecord {
	record := f.Question.Record(decision)
	if f.Call != nil {
		record.Action, record.Tool = coppicev1.AuditAction_AUDIT_ACTION_TOOL_CALL, approval.OneLine(f.Call.Tool)
	}
	return record
}

// New returns a judge that works until ctx ends.
func New(ctx context.Context, clients inject.Clients, log *audit.Log, rules *gatewayv1.Rules) *Judge {
	j := &Judge{life: ctx, clients: clients, log: log, evaluations: make(chan struct{}, maxEvaluations), flows: map[*Flow]*coppicev1.Decision{}}
	j.changing.Lock()
	defer j.changing.Unlock()
	j.current.Store(newEdition(ctx, rules, j.watchSecrets(rules)))
	context.AfterFunc(ctx, func() {
		j.changing.Lock()
		secrets := j.Secrets()
		j.changing.Unlock()
		secrets.Close()
	})
	return j
}

// Subject is who the session is.
func (j *Judge) Subject() *credentialsv1.Subject { return j.current.Load().rules.GetSubject() }

// Secrets are those that the session has now.
func (j *Judge) Secrets() *inject.Session { return j.current.Load().secrets }

// Headers are those to set in the session's requests.
func (j *Judge) Headers() []*coppicev1.HeaderRule {
	return j.current.Load().rules.GetEgress().GetHeaders()
}

// ResetsDenied reports whether a connection that is denied is to get no explanation.
func (j *Judge) ResetsDenied() bool { return j.current.Load().rules.GetEgress().GetResetDenied() }

// Opaque reports whether the rules ask for a connection not to be inspected.
func (j *Judge) Opaque(host string, port uint16) bool {
	return j.current.Load().hosts().opaque(host, port)
}

// Record adds to the audit log, and reports whether there was room.
func (j *Judge) Record(record *coppicev1.AuditRecord) bool { return j.log.Add(j.Subject(), record) }

// HasPolicy reports whether the session or its organisation has one, beside the host rules.
func (j *Judge) HasPolicy() bool {
	rules := j.current.Load().rules
	return rules.GetPolicySource() != "" || rules.GetCeilingSource() != ""
}

// JudgesTools reports whether a policy must see the session's tool calls.
func (j *Judge) JudgesTools() bool {
	panel, _ := j.current.Load().panel() // If that fails, all is denied.
	return panel.HasRuleFor(policy.Tool)
}

// Decide answers a question. The answer is shared, and must not be changed.
func (j *Judge) Decide(ctx context.Context, q Question) *coppicev1.Decision {
	if decision, ok := j.current.Load().decisions.Get(q); ok {
		return decision
	}
	return j.inTurn(ctx, func(e *edition) *coppicev1.Decision { return e.evaluate(ctx, q) })
}

func (j *Judge) inTurn(ctx context.Context, evaluate func(*edition) *coppicev1.Decision) *coppicev1.Decision {
	select {
	case j.evaluations <- struct{}{}:
		defer func() { <-j.evaluations }()
		return evaluate(j.current.Load())
	case <-ctx.Done():
		return policy.Deny(policy.ErrorRule, "it ended before the policy had answered")
	}
}

func (j *Judge) assess(ctx context.Context, f *Flow) *coppicev1.Decision {
	if f.Exchange != nil {
		if lapse := f.Exchange.Lapsed(ctx, j.Secrets()); lapse != nil {
			return policy.Deny(lapse.Rule, lapse.Reason)
		}
	}
	switch {
	case f.Call != nil:
		return j.inTurn(ctx, func(e *edition) *coppicev1.Decision { return e.evaluateCall(ctx, f.Question, f.Call) })
	case f.Unsent == nil:
		return j.Decide(ctx, f.Question)
	case f.Unsent() && j.JudgesTools():
		return changed()
	}
	return &coppicev1.Decision{Verdict: coppicev1.Verdict_VERDICT_ALLOW}
}

func changed() *coppicev1.Decision {
	return policy.Deny("policy-changed", "the policy has changed since the request began; send it again")
}

// Admit decides on something that lasts, and unless that denies it, keeps it under
// review until release is called.
func (j *Judge) Admit(ctx context.Context, f *Flow) (decision *coppicev1.Decision, release func()) {
	for {
		before := j.current.Load()
		if decision = j.assess(ctx, f); policy.Denies(decision) {
			return decision, func() {}
		}
		j.mu.Lock()
		// The review of a change made meanwhile has missed this flow.
		unchanged := j.current.Load() == before
		if unchanged {
			j.flows[f] = decision
		}
		j.mu.Unlock()
		if unchanged {
			return decision, func() { j.forget(f) }
		}
	}
}

// Readmit is Admit for a flow that takes the place of one that began with a decision.
func (j *Judge) Readmit(ctx context.Context, f *Flow, was *coppicev1.Decision) (denial *coppicev1.Decision, release func()) {
	decision, release := j.Admit(ctx, f)
	return objection(f, was, decision), release
}

// objection is why a flow that began with one decision must end at another, or nil.
func objection(f *Flow, was, now *coppicev1.Decision) *coppicev1.Decision {
	switch {
	case policy.Denies(now):
		return now
	case f.Question.Action == Request && (policy.Stricter(now, was) || asksAnew(now, was)):
		return changed()
	}
	return nil
}

// asksAnew reports whether another rule asks now. An approval answers only the one that asked.
func asksAnew(now, was *coppicev1.Decision) bool {
	return policy.Asks(now) && (now.GetRule() != was.GetRule() || now.GetCeiling() != was.GetCeiling())
}

func (j *Judge) forget(f *Flow) (known bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	_, known = j.flows[f]
	delete(j.flows, f)
	return known
}

// Configure replaces the rules, unless by older ones, and stops what they deny.
func (j *Judge) Configure(rules *gatewayv1.Rules) {
	j.changing.Lock()
	old := j.current.Load()
	if rules.GetRevision() < old.rules.GetRevision() || j.life.Err() != nil {
		j.changing.Unlock()
		return
	}
	secrets := old.secrets
	if !slices.Equal(rules.GetEgress().GetSecrets(), old.rules.GetEgress().GetSecrets()) || !proto.Equal(rules.GetSubject(), old.rules.GetSubject()) {
		secrets = secrets.Successor(rules.GetSubject(), rules.GetEgress().GetSecrets())
	}
	j.current.Store(newEdition(j.life, rules, secrets))
	j.changing.Unlock()

	if secrets != old.secrets {
		old.secrets.Close()
	}
	j.review()
}

func (j *Judge) watchSecrets(rules *gatewayv1.Rules) *inject.Session {
	return inject.New(j.clients, rules.GetSubject(), rules.GetEgress().GetSecrets(), func() {
		j.changing.Lock()
		defer j.changing.Unlock()
		old := j.current.Load()
		j.current.Store(newEdition(j.life, old.rules, old.secrets))
		go j.review()
	})
}

// review asks again about all that is under way.
func (j *Judge) review() {
	j.mu.Lock()
	flows := maps.Clone(j.flows)
	j.mu.Unlock()
	// A policy that runs out of time would otherwise do so once for each flow.
	var failure *coppicev1.Decision
	for f, was := range flows {
		decision := failure
		if decision == nil {
			decision = j.assess(j.life, f)
		}
		if decision.GetRule() == policy.ErrorRule {
			failure = decision
		}
		if denial := objection(f, was, decision); denial != nil && j.forget(f) && j.life.Err() == nil {
			f.Stop(denial)
			j.Record(f.Record(denial))
		}
	}
}
