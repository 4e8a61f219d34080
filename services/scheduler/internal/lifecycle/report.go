package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/singleflight"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/internal/templates"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const (
	// A report is answered after mendWait, so that no slow repair costs a node its lease.
	mendWait  = time.Second
	mendLimit = time.Minute
)

// Report takes in a node's report, and holds its sandboxes against the records.
func (m *Manager) Report(ctx context.Context, report *nodev1.ReportRequest) (*nodev1.ReportResponse, error) {
	for name, template := range report.GetTemplates() {
		if err := m.store.OfferTemplate(ctx, name, template); err != nil {
			return nil, err
		}
	}
	if err := m.fleet.Heard(ctx, report.GetStatus()); err != nil {
		return nil, err
	}
	audit := &audit{Manager: m, node: report.GetStatus().GetNode().GetId(), sandboxes: report.GetSandboxes()}
	base, _ := shared(&m.reads, "base", func() (*nodev1.Template, error) { return m.store.Template(m.life, templates.Base) })
	orgs, err := shared(&m.reads, "organisations", func() ([]string, error) { return m.store.Organisations(m.life) })
	for _, org := range orgs {
		err = cmp.Or(err, audit.compare(ctx, org))
	}
	if err != nil {
		return nil, err
	}
	audit.lag.reported = time.Now()
	m.lags.Store(audit.node, audit.lag)
	if len(audit.repairs) > 0 {
		select {
		case <-m.chore("follow the report of node "+audit.node, mendLimit, audit.mend):
		case <-time.After(mendWait):
		}
	}

	answer := &nodev1.ReportResponse{}
	if report.GetStatus().GetLeaving() {
		answer.CompletedHandoverId = m.seeOff(audit.node, report.GetStatus().GetHandoverId())
	}
	if m.fleet.Remote() {
		answer.Lease, answer.Owned = durationpb.New(m.fleet.Lease()), audit.owned
	}
	if base != nil {
		answer.Usual = &nodev1.WarmPool{TemplateDigest: base.GetDigest(), Size: m.usualSize()}
	}
	return answer, nil
}

// shared makes one read serve the reports that were written together.
func shared[T any](reads *singleflight.Group, name string, read func() (T, error)) (T, error) {
	result, err, _ := reads.Do(name, func() (any, error) { return read() })
	return result.(T), err
}

// audit is what comes of one report.
type audit struct {
	*Manager
	node      string
	sandboxes []*nodev1.Sandbox

	owned   []*nodev1.SandboxRef
	repairs []func(context.Context) error
	lag     lag
}

func (a *audit) mend(ctx context.Context) (err error) {
	for _, repair := range a.repairs {
		err = errors.Join(err, repair(ctx))
	}
	return err
}

func (a *audit) compare(ctx context.Context, org string) error {
	reported := map[string][]*nodev1.Sandbox{}
	for _, sandbox := range a.sandboxes {
		if ref := sandbox.GetRef(); ref.GetOrganisation() == org {
			reported[ref.GetSessionId()] = append(reported[ref.GetSessionId()], sandbox)
		}
	}
	if len(reported) > 0 {
		return a.compareAll(ctx, org, reported)
	}
	// A part of the database that is down must not cost the lease of a node that has nothing in it.
	ctx, cancel := context.WithTimeout(ctx, mendWait)
	defer cancel()
	_ = a.compareAll(ctx, org, nil)
	return nil
}

func (a *audit) compareAll(ctx context.Context, org string, reported map[string][]*nodev1.Sandbox) error {
	placed, err := a.store.ExpectedOn(ctx, org, a.node)
	if err != nil {
		return err
	}
	involved := slices.Compact(slices.Sorted(slices.Values(slices.AppendSeq(placed, maps.Keys(reported)))))
	if len(involved) == 0 {
		return nil
	}
	sessions, err := a.store.Sessions(ctx, org, involved)
	if err != nil {
		return err
	}
	_, policies, err := a.store.PolicyAndRevision(ctx, org, "")
	if err != nil {
		return err
	}
	for _, id := range involved {
		a.compareSession(sessions[id], reported[id], policies)
	}
	return nil
}

// compareSession takes a nil session for one that does not exist.
func (a *audit) compareSession(session *store.Session, sandboxes []*nodev1.Sandbox, policies uint64) {
	for _, sandbox := range sandboxes {
		if session != nil && owns(a.node, session, sandbox.GetRef().GetGeneration()) {
			a.owned = append(a.owned, sandbox.GetRef())
			a.lag.note(session)
		}
	}
	if session != nil && !idle(session) {
		return
	}
	expected := session != nil && session.GetNode() == a.node && (hasSandbox(session.GetState()) || session.Record.GetStranded())
	agrees := !expected
	var activity *coppicev1.Activity
	for _, sandbox := range sandboxes {
		if expected && sandbox.GetRef().GetGeneration() == session.GetGeneration() {
			agrees, activity = stateOf(sandbox) == session.GetState(), sandbox.GetActivity()
			if agrees && sandbox.GetRulesRevision() < session.Record.GetRulesRevision()+policies {
				a.repairs, activity = append(a.repairs, func(ctx context.Context) error { return a.pushRules(ctx, session) }), nil
			}
		} else {
			// A generation that the record has given up never comes back.
			go a.retire(a.life, a.node, sandbox.GetRef())
		}
	}
	if !agrees {
		a.repairs = append(a.repairs, func(ctx context.Context) error { return a.follow(ctx, session) })
	} else if activity != nil && session.GetState() == running {
		a.doze(session, activity.GetIdleFor().AsDuration())
	}
}

func stateOf(sandbox *nodev1.Sandbox) state {
	return map[nodev1.SandboxState]state{
		nodev1.SandboxState_SANDBOX_STATE_RUNNING: running,
		nodev1.SandboxState_SANDBOX_STATE_PAUSED:  paused,
	}[sandbox.GetState()]
}

// amend writes a session, unless somebody who knows better has done so meanwhile.
func (m *Manager) amend(ctx context.Context, session *store.Session, event *coppicev1.Event) error {
	txn := m.store.Begin(session.GetOrganisation())
	txn.PutSession(session)
	if event != nil {
		addEvent(txn, session, event)
	}
	if err := txn.Commit(ctx); !errors.Is(err, store.ErrConflict) {
		return err
	}
	return nil
}
