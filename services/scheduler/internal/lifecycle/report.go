package lifecycle

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/templates"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Each part of a report has a time limit, so that an unreachable Redis shard or a slow
// repair costs only the sandboxes that depend on it their lease.
const (
	recordWait  = 3 * time.Second
	listWait    = time.Second
	compareWait = 2 * time.Second
	mendWait    = time.Second
	mendLimit   = time.Minute
)

// Report takes in a node's report, and holds its sandboxes against the records.
func (m *Manager) Report(ctx context.Context, report *nodev1.ReportRequest) (*nodev1.ReportResponse, error) {
	node := report.GetStatus().GetNode().GetId()
	recordErr := m.recordReport(ctx, report)
	if recordErr != nil && !m.fleet.Remote() {
		return nil, recordErr
	}
	base, orgs := m.readForReport(ctx)
	sandboxes := map[string][]*nodev1.Sandbox{}
	for _, sandbox := range report.GetSandboxes() {
		org := sandbox.GetRef().GetOrganisation()
		sandboxes[org] = append(sandboxes[org], sandbox)
	}
	if recordErr != nil {
		return m.renewUnrecorded(ctx, node, orgs, sandboxes, recordErr)
	}

	all := &audit{Manager: m, node: node, lag: lag{reported: time.Now()}}
	for org, one := range auditEach(ctx, orgs, sandboxes, func(ctx context.Context, org string) (*audit, error) {
		one := &audit{Manager: m, node: node}
		return one, one.compare(ctx, org, sandboxes[org])
	}) {
		all.add(one)
		delete(sandboxes, org)
	}
	m.lags.Store(node, all.lag)
	if len(all.repairs) > 0 {
		waiting, cancel := rpc.WithStepTimeout(ctx, mendWait)
		defer cancel()
		select {
		case <-m.chore("follow the report of node "+node, mendLimit, all.mend):
		case <-waiting.Done():
		}
	}

	answer := &nodev1.ReportResponse{UnreachableOrganisations: slices.Sorted(maps.Keys(sandboxes))}
	if report.GetStatus().GetLeaving() {
		answer.CompletedHandoverId = m.seeOff(node, report.GetStatus().GetHandoverId())
	}
	if m.fleet.Remote() {
		answer.Lease, answer.Owned = durationpb.New(m.fleet.Lease()), all.owned
	}
	if base != nil {
		answer.Usual = &nodev1.WarmPool{TemplateDigest: base.GetDigest(), Size: m.usualSize()}
	}
	return answer, nil
}

// recordReport writes a node's templates and its status.
func (m *Manager) recordReport(ctx context.Context, report *nodev1.ReportRequest) error {
	ctx, cancel := rpc.WithStepTimeout(ctx, recordWait)
	defer cancel()
	var offers errgroup.Group
	for name, template := range report.GetTemplates() {
		offers.Go(func() error { return m.store.OfferTemplate(ctx, name, template) })
	}
	if !m.fleet.Remote() {
		// One machine counts as ready once its status is written.
		if err := offers.Wait(); err != nil {
			return err
		}
	}
	err := m.fleet.RecordReport(ctx, report.GetStatus())
	_ = offers.Wait() // A template's shard must not cost the lease, and the next report offers it again.
	return err
}

// readForReport makes one read serve the reports that were written together. If Redis is
// slow, it returns no template, and the organisations as they were last listed.
func (m *Manager) readForReport(ctx context.Context) (base *nodev1.Template, orgs []string) {
	ctx, cancel := rpc.WithStepTimeout(ctx, listWait)
	defer cancel()
	template := m.reads.DoChan("base", func() (any, error) { return m.store.Template(m.life, templates.Base) })
	listed := m.reads.DoChan("organisations", func() (any, error) {
		orgs, err := m.store.Organisations(m.life)
		if err == nil {
			m.organisations.Store(orgs)
		}
		return nil, err
	})
	for range 2 {
		select {
		case read := <-template:
			base = read.Val.(*nodev1.Template)
		case <-listed:
		case <-ctx.Done():
		}
	}
	orgs, _ = m.organisations.Load().([]string)
	return base, orgs
}

// renewUnrecorded answers a report while the shard with the nodes' reports is unreachable.
// Another scheduler may reach it, and count the node as lost. So the lease is first written
// among each organisation's own keys, where a takeover looks for it.
func (m *Manager) renewUnrecorded(ctx context.Context, node string, orgs []string, sandboxes map[string][]*nodev1.Sandbox, cause error) (*nodev1.ReportResponse, error) {
	hosted := slices.DeleteFunc(slices.Clone(orgs), func(org string) bool { return sandboxes[org] == nil })
	answer := &nodev1.ReportResponse{OwnedLease: durationpb.New(m.fleet.Lease())}
	for _, owned := range auditEach(ctx, hosted, sandboxes, func(ctx context.Context, org string) (owned []*nodev1.SandboxRef, _ error) {
		if err := m.store.PutNodeLease(ctx, org, node, m.defaults.NodeTimeout); err != nil {
			return nil, err
		}
		var ids []string
		for _, sandbox := range sandboxes[org] {
			ids = append(ids, sandbox.GetRef().GetSessionId())
		}
		sessions, err := m.store.Sessions(ctx, org, ids)
		for _, sandbox := range sandboxes[org] {
			// A start that is under way can be moved to another node without a takeover.
			ref := sandbox.GetRef()
			if session := sessions[ref.GetSessionId()]; session != nil && session.GetGeneration() == ref.GetGeneration() && owns(node, session, ref.GetGeneration()) {
				owned = append(owned, ref)
			}
		}
		return owned, err
	}) {
		answer.Owned = append(answer.Owned, owned...)
	}
	if len(answer.GetOwned()) == 0 {
		return nil, cause
	}
	return answer, nil
}

// auditEach calls check for all organisations at once, and returns the results of those for
// which it succeeded in time. It waits less long for those that have no sandbox on the node.
func auditEach[T any](ctx context.Context, orgs []string, sandboxes map[string][]*nodev1.Sandbox, check func(context.Context, string) (T, error)) map[string]T {
	var mu sync.Mutex
	var checks sync.WaitGroup
	results := map[string]T{}
	for _, org := range orgs {
		wait := compareWait
		if sandboxes[org] == nil {
			wait = listWait
		}
		checks.Go(func() {
			ctx, cancel := rpc.WithStepTimeout(ctx, wait)
			defer cancel()
			if result, err := check(ctx, org); err == nil {
				mu.Lock()
				defer mu.Unlock()
				results[org] = result
			}
		})
	}
	checks.Wait()
	return results
}

// audit is what comes of one report, or of one organisation's part in it.
type audit struct {
	*Manager
	node string

	owned   []*nodev1.SandboxRef
	repairs []func(context.Context) error
	lag     lag
}

func (a *audit) add(part *audit) {
	a.owned, a.repairs = append(a.owned, part.owned...), append(a.repairs, part.repairs...)
	a.lag.unstored, a.lag.overdue = max(a.lag.unstored, part.lag.unstored), max(a.lag.overdue, part.lag.overdue)
}

func (a *audit) mend(ctx context.Context) (err error) {
	for _, repair := range a.repairs {
		err = errors.Join(err, repair(ctx))
	}
	return err
}

func (a *audit) compare(ctx context.Context, org string, sandboxes []*nodev1.Sandbox) error {
	reported := map[string][]*nodev1.Sandbox{}
	for _, sandbox := range sandboxes {
		id := sandbox.GetRef().GetSessionId()
		reported[id] = append(reported[id], sandbox)
	}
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
	expected := session != nil && expects(a.node, session)
	agrees := !expected
	// current is the session's sandbox, unless its rules have to be put right first.
	var current *nodev1.Sandbox
	for _, sandbox := range sandboxes {
		if expected && sandbox.GetRef().GetGeneration() == session.GetGeneration() {
			agrees, current = stateOf(sandbox) == session.GetState(), sandbox
			if agrees && sandbox.GetRulesRevision() < session.Record.GetRulesRevision()+policies {
				a.repairs, current = append(a.repairs, func(ctx context.Context) error { return a.pushRules(ctx, session) }), nil
			}
		} else {
			a.reclaim(a.node, sandbox.GetRef())
		}
	}
	if session != nil && slices.ContainsFunc(sandboxes, func(sandbox *nodev1.Sandbox) bool { return isForgotten(session, sandbox.GetRef()) }) {
		// The record is behind, and is about to be put right.
		return
	}
	switch {
	case !agrees:
		a.repairs = append(a.repairs, func(ctx context.Context) error { return a.follow(ctx, session) })
	case current == nil:
	case len(newKills(session, current)) > 0:
		a.repairs = append(a.repairs, func(ctx context.Context) error { return a.recordKills(ctx, session, current) })
	case session.GetState() == running:
		a.doze(session, current)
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
