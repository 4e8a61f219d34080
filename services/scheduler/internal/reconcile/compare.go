package reconcile

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// comparison is the result of comparing a report, or one organisation's part of it, with the records.
type comparison struct {
	*Reconciler
	node string

	// owned holds the sandboxes that the node may go on running.
	owned   []*nodev1.SandboxRef
	repairs []func(context.Context) error
	lag     uploadLag
	// untouched holds the records that were read, less those that a repair or a job may modify.
	untouched map[string]*store.Session
}

func (c *comparison) add(part *comparison) {
	c.owned, c.repairs = append(c.owned, part.owned...), append(c.repairs, part.repairs...)
	c.lag.unstored, c.lag.overdue = max(c.lag.unstored, part.lag.unstored), max(c.lag.overdue, part.lag.overdue)
}

func (c *comparison) repair(ctx context.Context) (err error) {
	for _, repair := range c.repairs {
		err = errors.Join(err, repair(ctx))
	}
	return err
}

func (c *comparison) compare(ctx context.Context, org string, sandboxes []*nodev1.Sandbox, known map[string]*store.Session) error {
	reported := make(map[string][]*nodev1.Sandbox, len(sandboxes))
	for _, sandbox := range sandboxes {
		id := sandbox.GetRef().GetSessionId()
		reported[id] = append(reported[id], sandbox)
	}
	expected, err := c.Store.ExpectedOn(ctx, org, c.node)
	if err != nil {
		return err
	}
	involved := slices.Compact(slices.Sorted(slices.Values(slices.AppendSeq(expected, maps.Keys(reported)))))
	if len(involved) == 0 {
		return nil
	}
	found, err := c.Store.Reread(ctx, org, involved, known)
	if err != nil {
		return err
	}
	if len(found) == 0 {
		if err := c.requireOrganisation(ctx, org); err != nil {
			return err
		}
	}
	_, policyRevision, err := c.Store.Policies.GetWithRevision(ctx, org, "")
	if err != nil {
		return err
	}
	c.untouched = found
	for _, id := range involved {
		if session := found[id]; session != nil {
			c.compareSession(session, reported[id], policyRevision)
			continue
		}
		for _, sandbox := range reported[id] {
			c.reclaim(c.node, sandbox.GetRef())
		}
	}
	return nil
}

func (c *comparison) compareSession(session *store.Session, sandboxes []*nodev1.Sandbox, policyRevision uint64) {
	for _, sandbox := range sandboxes {
		if state.OwnsGeneration(c.node, session, sandbox.GetRef().GetGeneration()) {
			c.owned = append(c.owned, sandbox.GetRef())
			c.lag.include(session)
		}
	}
	if !session.Idle() {
		return
	}
	expected := isExpectedOn(c.node, session)
	var current *nodev1.Sandbox
	var recordIsBehind bool
	for _, sandbox := range sandboxes {
		if expected && sandbox.GetRef().GetGeneration() == session.GetGeneration() {
			current = sandbox
		} else {
			recordIsBehind = recordIsBehind || isStartLost(session, sandbox.GetRef())
			c.reclaim(c.node, sandbox.GetRef())
		}
	}
	later := func(repair func(context.Context) error) {
		c.repairs = append(c.repairs, repair)
		delete(c.untouched, session.GetId())
	}
	switch agrees := stateOf(current) == session.GetState(); {
	case agrees && current.GetRulesRevision() < session.Record.GetRulesRevision()+policyRevision:
		later(func(ctx context.Context) error { return c.Policies.Push(ctx, session) })
	case recordIsBehind || !expected:
	case !agrees:
		later(func(ctx context.Context) error { return c.updateFromNode(ctx, session) })
	case len(newKills(session, current)) > 0:
		later(func(ctx context.Context) error { return c.recordKills(ctx, session, current) })
	case session.GetState() == state.Running && seemsIdle(session, current):
		delete(c.untouched, session.GetId())
		c.sleepIfIdle(session)
	}
}

// isExpectedOn reports whether a session relies on a node for its sandbox, or for that sandbox's disk.
func isExpectedOn(node string, session *store.Session) bool {
	return session.GetNode() == node && state.Of(session).NeedsNode()
}

// stateOf returns Running or Paused, and the zero state for a sandbox that is neither or is nil.
func stateOf(sandbox *nodev1.Sandbox) state.State {
	return map[nodev1.SandboxState]state.State{
		nodev1.SandboxState_SANDBOX_STATE_RUNNING: state.Running,
		nodev1.SandboxState_SANDBOX_STATE_PAUSED:  state.Paused,
	}[sandbox.GetState()]
}

// newKills returns a sandbox's out-of-memory kills that have no event yet.
func newKills(session *store.Session, sandbox *nodev1.Sandbox) []*guestv1.OutOfMemoryKill {
	r, generation := session.Record, sandbox.GetRef().GetGeneration()
	return slices.DeleteFunc(slices.Clone(sandbox.GetOutOfMemoryKills()), func(kill *guestv1.OutOfMemoryKill) bool {
		return generation == r.GetOutOfMemoryGeneration() && kill.GetNumber() <= r.GetOutOfMemoryNumber()
	})
}

// recordKills adds an event for each new kill. If no caller was waiting for the command, the next caller is told too.
func (r *Reconciler) recordKills(ctx context.Context, session *store.Session, sandbox *nodev1.Sandbox) error {
	txn := r.Store.Begin(session.GetOrganisation())
	for _, kill := range newKills(session, sandbox) {
		message := fmt.Sprintf("the session ran out of memory, so the processes of command %q (%q) were killed", kill.GetProcessId(), kill.GetCommandLine())
		state.AddEvent(txn, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_OUT_OF_MEMORY, Message: message})
		if kill.GetBackground() {
			state.AddLoss(session, &coppicev1.Loss{Message: message})
		}
		session.Record.OutOfMemoryGeneration, session.Record.OutOfMemoryNumber = sandbox.GetRef().GetGeneration(), kill.GetNumber()
	}
	_, err := txn.TryPutSession(ctx, session)
	return err
}
