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

	"github.com/coppice/coppice/internal/policy"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/gateway/internal/audit"
	"github.com/coppice/coppice/services/gateway/internal/inject"
)

// maxEvaluations is how many cores one session's policy can keep busy.
const maxEvaluations = 2

// Judge decides for one sandbox.
type Judge struct {
	life        context.Context
	grants      credentialsv1.GrantServiceClient
	log         *audit.Log
	evaluations chan struct{}

	changing sync.Mutex // Held to replace current.
	current  atomic.Pointer[edition]

	mu    sync.Mutex
	flows map[*flow]struct{}
}

// flow is a connection or request that is under way.
type flow struct {
	question Question
	exchange *inject.Exchange // Set if it carries a secret.
	stop     func(denial *coppicev1.Decision)
}

// New returns a judge that works until ctx ends.
func New(ctx context.Context, grants credentialsv1.GrantServiceClient, log *audit.Log, rules *gatewayv1.Rules) *Judge {
	j := &Judge{life: ctx, grants: grants, log: log, evaluations: make(chan struct{}, maxEvaluations), flows: map[*flow]struct{}{}}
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

// Decide answers a question. The answer is shared, and must not be changed.
func (j *Judge) Decide(ctx context.Context, q Question) *coppicev1.Decision {
	if decision, ok := j.current.Load().decisions.Get(q); ok {
		return decision
	}
	select {
	case j.evaluations <- struct{}{}:
		defer func() { <-j.evaluations }()
	case <-ctx.Done():
		return policy.Deny(policy.ErrorRule, "it ended before the policy had answered")
	}
	current := j.current.Load()
	if decision, ok := current.decisions.Get(q); ok {
		return decision
	}
	return current.evaluate(ctx, q)
}

// Admit decides on something that lasts. If that is allowed, but denied after a
// change before release is called, stop is called.
func (j *Judge) Admit(ctx context.Context, q Question, stop func(denial *coppicev1.Decision)) (decision *coppicev1.Decision, release func()) {
	return j.admit(ctx, &flow{question: q, stop: stop})
}

// AdmitExchange is Admit for a request that carries secrets, and so also ends with them.
func (j *Judge) AdmitExchange(ctx context.Context, q Question, exchange *inject.Exchange, stop func(denial *coppicev1.Decision)) (decision *coppicev1.Decision, release func()) {
	return j.admit(ctx, &flow{q, exchange, stop})
}

func (j *Judge) assess(ctx context.Context, f *flow) *coppicev1.Decision {
	if f.exchange != nil {
		if lapse := f.exchange.Lapsed(ctx, j.Secrets()); lapse != nil {
			return policy.Deny(lapse.Rule, lapse.Reason)
		}
	}
	return j.Decide(ctx, f.question)
}

func (j *Judge) admit(ctx context.Context, f *flow) (decision *coppicev1.Decision, release func()) {
	for {
		before := j.current.Load()
		if decision = j.assess(ctx, f); !policy.Allows(decision) {
			return decision, func() {}
		}
		j.mu.Lock()
		// The review of a change made meanwhile has missed this flow.
		unchanged := j.current.Load() == before
		if unchanged {
			j.flows[f] = struct{}{}
		}
		j.mu.Unlock()
		if unchanged {
			return decision, func() { j.forget(f) }
		}
	}
}

func (j *Judge) forget(f *flow) (known bool) {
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
	return inject.New(j.grants, rules.GetSubject(), rules.GetEgress().GetSecrets(), func() {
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
	flows := slices.Collect(maps.Keys(j.flows))
	j.mu.Unlock()
	// A policy that runs out of time would otherwise do so once for each flow.
	var failure *coppicev1.Decision
	for _, f := range flows {
		decision := failure
		if decision == nil {
			decision = j.assess(j.life, f)
		}
		if decision.GetRule() == policy.ErrorRule {
			failure = decision
		}
		if !policy.Allows(decision) && j.forget(f) && j.life.Err() == nil {
			f.stop(decision)
			j.Record(f.question.Record(decision))
		}
	}
}
