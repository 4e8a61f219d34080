package approvals

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/coppice/coppice/services/scheduler/internal/perorg"
)

const (
	// An approval that is settled is kept this long, unless so many are newer.
	keptFor = 7 * 24 * time.Hour
	maxKept = 1000
)

// Run does what no caller is waiting for, until ctx ends.
func (d *Desk) Run(ctx context.Context) {
	var loops sync.WaitGroup
	repeat := func(doing string, every time.Duration, pass func(ctx context.Context, org string) error) {
		loops.Go(func() { perorg.Loop{Doing: doing, Every: every, List: d.store.Organisations, Pass: pass}.Run(ctx) })
	}
	repeat("expire approvals", time.Second, d.expire)
	repeat("post approvals", time.Second, d.postDue)
	repeat("remove old approvals", time.Minute, d.prune)
	repeat("keep the webhooks' secrets", 24*time.Hour, d.renewSecret)
	loops.Wait()
}

func (d *Desk) expire(ctx context.Context, org string) error {
	inbox, err := d.store.Inbox(ctx, org)
	if err != nil || len(inbox.GetEntries()) == 0 {
		return err
	}
	var involved []string
	for _, entry := range inbox.GetEntries() {
		involved = append(involved, entry.GetSessionId())
	}
	sessions, err := d.store.Sessions(ctx, org, involved)
	for _, entry := range inbox.GetEntries() {
		gone := entry.GetSessionId() != "" && sessions[entry.GetSessionId()] == nil
		if err != nil || !gone && time.Now().Before(entry.GetExpireTime().AsTime()) {
			continue
		}
		err = d.attempt(ctx, org, func(c *change) error {
			a, err := d.store.Approval(ctx, org, entry.GetId())
			switch {
			case a == nil || !a.Open() || !gone && !overdue(a):
				return err
			case gone:
				a.Reason = "its session was deleted"
			case a.Pending():
				a.Reason = "nobody answered in time; to ask again, repeat the request"
			default:
				a.Reason = "it was approved, but the request did not come again"
			}
			return c.enter(ctx, a, expired, nil)
		})
	}
	return err
}

func (d *Desk) prune(ctx context.Context, org string) error {
	old, err := d.store.OldApprovals(ctx, org, time.Now().Add(-keptFor), maxKept)
	for _, id := range old {
		err = errors.Join(err, d.attempt(ctx, org, func(c *change) error { return c.remove(ctx, id) }))
	}
	return err
}

// remove deletes an approval, unless it could still let a request go.
func (c *change) remove(ctx context.Context, id string) error {
	a, err := c.store.Approval(ctx, c.org, id)
	if a == nil || a.Open() {
		return err
	}
	if a.Approved() && a.GetForSession() {
		if found, err := c.store.Sessions(ctx, c.org, []string{a.GetSessionId()}); err != nil || len(found) > 0 {
			return err
		}
	}
	newest, err := c.store.ApprovalFor(ctx, c.org, a.Record.GetDigest())
	if err != nil {
		return err
	}
	c.txn.DeleteApproval(c.inbox, a, newest == id)
	return c.txn.Commit(ctx)
}
