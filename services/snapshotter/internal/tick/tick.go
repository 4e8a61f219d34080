// Package tick has the sandboxes of a node snapshotted on their schedules. It keeps
// nothing: a session's ticks fall on the same instants after a restart.
package tick

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

const (
	// The node is asked four times in the shortest interval, within these bounds. The
	// upper one is the shortest interval that a new sandbox can have.
	minListEvery, maxListEvery = 250 * time.Millisecond, time.Second
	maxRetryDelay              = 5 * time.Second
)

type outcome int

const (
	// covered is a snapshot taken, or nothing new to take.
	covered outcome = iota
	// putOff is a session in another step, or a service that is away.
	putOff
	failed
)

// tick is one try at a scheduled snapshot.
type tick struct {
	plan    *plan
	full    bool
	began   time.Time
	outcome outcome
}

type sandboxKey struct {
	session    string
	generation uint64
}

type ticker struct {
	node  nodev1.SandboxServiceClient
	fleet nodev1.FleetServiceClient

	plans map[sandboxKey]*plan
	// starting is how many sandboxes callers are waiting for.
	starting uint32
	underWay int
	ended    chan tick
}

// Run ticks until ctx ends. Ticks go one at a time, and not while a sandbox starts,
// except for those that could otherwise be an interval late.
func Run(ctx context.Context, node nodev1.SandboxServiceClient, fleet nodev1.FleetServiceClient) {
	t := &ticker{node: node, fleet: fleet, ended: make(chan tick)}
	looks := time.NewTicker(minListEvery)
	defer looks.Stop()
	for listed := (time.Time{}); ; {
		select {
		case now := <-looks.C:
			if now.Sub(listed) > t.listEvery()-minListEvery/2 {
				if !t.list(ctx) {
					continue
				}
				listed = now
			}
		case done := <-t.ended:
			t.underWay--
			done.plan.settle(done, time.Now())
		case <-ctx.Done():
			return
		}
		t.beginDue(ctx)
	}
}

// list brings the plans up to date, and reports whether the node answered.
func (t *ticker) list(ctx context.Context) bool {
	listed, err := t.node.ListSandboxes(ctx, &nodev1.ListSandboxesRequest{})
	if err != nil {
		return false
	}
	plans := map[sandboxKey]*plan{}
	for _, sandbox := range listed.GetSandboxes() {
		// One that is paused may have work from just before.
		if sandbox.GetState() == nodev1.SandboxState_SANDBOX_STATE_ENDED {
			continue
		}
		key := sandboxKey{sandbox.GetRef().GetSessionId(), sandbox.GetRef().GetGeneration()}
		if plans[key] = t.plans[key]; plans[key] == nil {
			plans[key] = newPlan(sandbox.GetRef(), time.Now())
		}
		plans[key].update(sandbox)
	}
	t.plans, t.starting = plans, listed.GetStarting()
	return true
}

func (t *ticker) listEvery() time.Duration {
	every := maxListEvery
	for _, p := range t.plans {
		for _, interval := range []time.Duration{p.disk.interval, p.full.interval} {
			if interval > 0 {
				every = min(every, interval/4)
			}
		}
	}
	if t.starting > 0 {
		return minListEvery
	}
	return max(every, minListEvery)
}

func (t *ticker) beginDue(ctx context.Context) {
	type waiting struct {
		*plan
		deadline time.Time
	}
	var queue []waiting
	now := time.Now()
	for _, p := range t.plans {
		if deadline, due := p.due(now); due {
			queue = append(queue, waiting{p, deadline})
		}
	}
	slices.SortFunc(queue, func(a, b waiting) int { return a.deadline.Compare(b.deadline) })
	for _, next := range queue {
		if (t.underWay > 0 || t.starting > 0) && now.Before(next.deadline) {
			return
		}
		next.ticking = true
		t.underWay++
		go func(one tick) {
			one.outcome = t.take(ctx, one.plan.ref, one.full)
			select {
			case t.ended <- one:
			case <-ctx.Done():
			}
		}(tick{plan: next.plan, full: next.full.due(now), began: now})
	}
}

func (t *ticker) take(ctx context.Context, ref *nodev1.SandboxRef, full bool) outcome {
	// Without an answer, the snapshot itself will show what is wrong.
	if changes, err := t.node.GetChanges(ctx, &nodev1.GetChangesRequest{Ref: ref}); err == nil {
		if full && !changes.GetStateChanged() || !full && !changes.GetDiskChanged() {
			return covered
		}
	}
	result, err := t.fleet.Tick(ctx, &nodev1.TickRequest{Ref: ref, Full: full})
	switch {
	case result.GetTaken():
		return covered
	case err == nil, status.Code(err) == codes.Unavailable, status.Code(err) == codes.NotFound, ctx.Err() != nil:
		return putOff
	default:
		slog.Warn("a scheduled snapshot failed", "session", ref.GetSessionId(), "full", full, "error", err)
		return failed
	}
}
