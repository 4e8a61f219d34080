package drain

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/background"
	"github.com/coppice/coppice/services/scheduler/internal/perorg"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// DeleteNode ends a node's enrolment, and forgets the node once it has no sessions.
func (d *Drainer) DeleteNode(ctx context.Context, req *coppicev1.DeleteNodeRequest) error {
	node := req.GetNode()
	if _, err := d.Fleet.Refresh(ctx); err != nil {
		return err
	}
	described, unknown := d.Fleet.Get(node)
	member, memberErr := d.Store.Nodes.Member(ctx, node)
	remaining, listErr := d.sessionsOn(ctx, node)
	switch err := cmp.Or(memberErr, listErr); {
	case err != nil:
		return err
	case member == nil && unknown != nil:
		return unknown
	case !d.Fleet.Alive(node):
	case !d.Fleet.Remote():
		return status.Errorf(codes.FailedPrecondition, "node %s is this machine's own", node)
	case !req.GetForce() && (len(remaining) > 0 || !described.GetDraining()):
		return status.Errorf(codes.FailedPrecondition, "node %s is in use: drain it first, or force it and lose its sessions' work since their last uploads", node)
	case !req.GetForce():
		if err := d.checkNoneStranded(ctx, node); err != nil {
			return err
		}
	}
	if err := d.Store.Nodes.DeleteMember(ctx, node); err != nil {
		return err
	}
	if err := d.Store.Nodes.SetDraining(ctx, node, true); err != nil {
		return err
	}
	return d.ForgetIfDeleted(ctx, node)
}

// ForgetIfDeleted removes the record of a deleted node, unless sessions have yet to be taken off it.
func (d *Drainer) ForgetIfDeleted(ctx context.Context, node string) error {
	if member, err := d.Store.Nodes.Member(ctx, node); member != nil || err != nil {
		return err
	}
	if remaining, err := d.sessionsOn(ctx, node); len(remaining) > 0 || err != nil {
		return err
	}
	if err := d.Store.Nodes.Delete(ctx, node); err != nil {
		return err
	}
	d.Jobs.Start("remove the runtime build of node "+node, background.LongJob, func(ctx context.Context) error {
		_, err := d.Storage.Delete(ctx, &snapshotterv1.DeleteRequest{Ref: &snapshotterv1.ImageRef{Name: "runtimes/" + node}})
		return err
	})
	_, err := d.Fleet.Refresh(ctx)
	return err
}

// sessionsOn lists the sessions that have a sandbox on a node, or are starting one there.
func (d *Drainer) sessionsOn(ctx context.Context, node string) (list []*store.Session, _ error) {
	var mu sync.Mutex
	err := d.eachOrganisation(ctx, func(org string) error {
		// An operation moves its session from one of these lists to the other and back, so one is read twice.
		before, beforeErr := d.Store.Pending(ctx, org)
		placed, placedErr := d.Store.PlacedOn(ctx, org, node)
		after, afterErr := d.Store.Pending(ctx, org)
		found, err := d.Store.Sessions(ctx, org, slices.Concat(before, placed, after))
		mu.Lock()
		defer mu.Unlock()
		for _, session := range found {
			if state.Owns(node, session) {
				list = append(list, session)
			}
		}
		return cmp.Or(beforeErr, placedErr, afterErr, err)
	})
	return list, err
}

// checkNoneStranded returns an error if the node has the only copy of a failed session's disk.
func (d *Drainer) checkNoneStranded(ctx context.Context, node string) error {
	return d.eachOrganisation(ctx, func(org string) error {
		expected, expectedErr := d.Store.ExpectedOn(ctx, org, node)
		found, err := d.Store.Sessions(ctx, org, expected)
		for id, session := range found {
			if state.Of(session).Stranded() {
				return status.Errorf(codes.FailedPrecondition, "node %s has the newest work of session %s, which is not saved yet (%s): fix that or delete the session, and try again",
					node, id, session.GetStateReason())
			}
		}
		return cmp.Or(expectedErr, err)
	})
}

// eachOrganisation may call do concurrently.
func (d *Drainer) eachOrganisation(ctx context.Context, do func(org string) error) error {
	orgs, err := d.Store.Organisations(ctx)
	return cmp.Or(err, perorg.Each(orgs, do))
}
