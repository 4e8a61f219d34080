package approvals

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/coppice/coppice/services/scheduler/internal/perorg"
)

const (
	// A closed approval is kept for retention, and only while it is among the newest maxRetained.
	retention   = 7 * 24 * time.Hour
	maxRetained = 1000
)

// Run does the background work until ctx ends.
func (s *Service) Run(ctx context.Context) {
	var loops sync.WaitGroup
	queues := s.store.NewQueues(retention, maxRetained)
	for _, loop := range []perorg.Loop{
		{Doing: "expire approvals", Every: time.Second, List: queues.Open.Due, Pass: s.expire},
		{Doing: "send approvals to webhooks", Every: time.Second, List: queues.Messages.Due, Pass: s.postDue},
		// An old approval stays for as long as its session does, so it must not keep its organisation due.
		{Doing: "remove old approvals", Every: time.Minute, List: queues.Old.Take, Pass: s.prune},
		{Doing: "renew the webhooks' secrets", Every: time.Minute, List: queues.Webhooks.Take, Pass: s.renewSecret},
	} {
		loops.Go(func() { loop.Run(ctx) })
	}
	loops.Wait()
}

func (s *Service) expire(ctx context.Context, org string) error {
	inbox, err := s.store.Inbox(ctx, org)
	if err != nil || len(inbox.GetEntries()) == 0 {
		return err
	}
	var involved []string
	for _, entry := range inbox.GetEntries() {
		involved = append(involved, entry.GetSessionId())
	}
	sessions, err := s.store.Sessions(ctx, org, involved)
	for _, entry := range inbox.GetEntries() {
		gone := entry.GetSessionId() != "" && sessions[entry.GetSessionId()] == nil
		if err != nil || !gone && time.Now().Before(entry.GetExpireTime().AsTime()) {
			continue
		}
		err = s.transact(ctx, org, func(c *change) error {
			a, err := s.store.Approval(ctx, org, entry.GetId())
			switch {
			case a == nil || !a.Open() || !gone && !isOverdue(a):
				return err
			case gone:
				a.Reason = "its session was deleted"
			case a.Pending():
				a.Reason = "nobody answered in time; to ask again, repeat the request"
			default:
				a.Reason = "it was approved, but the request was not repeated"
			}
			return c.commitState(ctx, a, expired, nil)
		})
	}
	return err
}

func (s *Service) prune(ctx context.Context, org string) error {
	old, err := s.store.OldApprovals(ctx, org, time.Now().Add(-retention), maxRetained)
	for _, id := range old {
		err = errors.Join(err, s.transact(ctx, org, func(c *change) error { return c.remove(ctx, id) }))
	}
	return err
}

// remove deletes an approval, unless it could still allow a request.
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
